"""What some cards report about themselves."""

from tilepipe.backends.cuda.device import Device

T4 = Device("T4", 75, 64 * 1024, 40, 16 * 2**30)
A10 = Device("A10", 86, 99 * 1024, 72, 24 * 2**30)
H100 = Device("H100", 90, 227 * 1024, 132, 80 * 2**30)
B200 = Device("B200", 100, 227 * 1024, 148, 180 * 2**30)
DEVICES = [T4, A10, H100, B200]
