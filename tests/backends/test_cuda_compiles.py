"""NVRTC needs no GPU, so every kernel family is compiled for old and new cards wherever the tests run."""

import numpy as np
import pytest

from tests.backends.devices import DEVICES, H100
from tests.backends.hasty import optimising
from tilepipe.backends.algorithms import can_count
from tilepipe.backends.cuda.codecs.encoders import encoder_kernel
from tilepipe.backends.cuda.codecs.runner import codec_sources
from tilepipe.backends.cuda.patch_variants import classes_variant
from tilepipe.backends.cuda.variant import Pixels
from tilepipe.backends.cuda.variants import average_variant, choose_general_variant, choose_variant
from tilepipe.geometry.windows import make_window
from tilepipe.ops.rank import UPPER_MIDDLE

pytest.importorskip("tilepipe.backends.cuda.compiler", reason="NVRTC's bindings are not installed")

WINDOWS = [
    ((1, 3, 3), "box"),
    ((1, 31, 31), "box"),
    ((1, 101, 101), "box"),
    ((1, 255, 255), "box"),
    ((7, 7, 7), "box"),
    ((1, 31, 31), "disk"),
    ((1, 161, 161), "disk"),
    (None, np.eye(35)[np.newaxis]),
]
# Every card compiles each of these, and optimises the one that has its place in DEVICES.
PIXELS = [("u1", True), ("i8", False), ("u2", False), ("f4", False)]


@pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.name)
@pytest.mark.parametrize(("dtype", "has_nodata"), PIXELS)
def test_every_family_compiles(device, dtype, has_nodata):
    pixels = Pixels(np.dtype(dtype), has_nodata)
    windows = [make_window(3, *arguments) for arguments in WINDOWS]
    variants = [choose_variant(window, UPPER_MIDDLE, pixels, device, "mean") for window in windows]
    variants.append(average_variant(pixels, (1, 8, 256)))
    variants.append(classes_variant(windows[1], pixels, device, 256 * has_nodata, True))
    assert {variant.kernel for variant in variants} == {
        "network",
        "tile_sort",
        "wide_tile_sort",
        "patch_walk",
        "classes",
        "pivot",
        "bisection",
        "average",
    }
    with optimising(PIXELS.index((dtype, has_nodata)) == DEVICES.index(device)) as compiler:
        for variant in variants:
            assert compiler.cubin_for(variant, device.architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.name)
def test_the_deflate_encoder_compiles(device):
    """NVRTC refuses more static shared memory than every card has."""
    kernel = encoder_kernel("compress", False, is_deflate=True)
    with optimising(device == H100) as compiler:
        cubin = compiler.cached_cubin(kernel.file, codec_sources(), device.architecture, kernel.definitions)
    assert all(f".text.{name}".encode() in cubin for name in ("shuffle", "compress", "pack"))


@pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.name)
def test_every_size_fits_the_device(device):
    sizes = [(1, k, k) for k in [*range(1, 200), 1025]] + [(k, k, k) for k in range(2, 40)]
    for size in [
        *sizes,
        (1, 1, 1025),
        (1, 1025, 2),
        (1025, 1, 1),
        (1025, 20, 20),
        (63, 3, 3),
        (102, 1, 1),
        *np.eye(3, dtype=int) * 2999 + 1,
    ]:
        for footprint in "box", "disk":
            window, pixels = make_window(3, size, footprint), Pixels(np.dtype("f8"), False)
            assert choose_general_variant(window, pixels, device).shared_bytes <= device.shared_bytes
            if can_count(window, "cuda"):
                assert classes_variant(window, pixels, device, 0, True).shared_bytes <= device.shared_bytes
