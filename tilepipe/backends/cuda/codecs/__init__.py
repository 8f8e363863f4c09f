"""Decodes, encodes and rearranges chunks on the device. The same sources build for the host, for the tests."""
