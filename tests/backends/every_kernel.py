"""Runs each CUDA kernel family at edges, inside, and over missing pixels. For test_sanitizer.py."""

import cupy
import numpy as np

import tilepipe
from tests.backends.devices import T4
from tests.helpers import noise
from tests.windows import fields
from tilepipe.backends.cuda import arrays
from tilepipe.backends.cuda.backend import CudaBackend
from tilepipe.backends.cuda.codecs.device_runner import DeviceRunner
from tilepipe.backends.cuda.codecs.memory import DeviceMemory
from tilepipe.backends.cuda.codecs.tile_encoder import DeviceEncoder
from tilepipe.compression import Codec
from tilepipe.formats.layouts.stored_array import StoredArray

CASES = [
    ("u2", (140, 400), {"size": 3}),
    ("f4", (70, 270), {"size": 4, "even": "mean", "mode": "constant"}),
    ("u2", (7, 40, 140), {"size": 3, "nodata": 0}),
    ("u1", (40, 70), {"size": 31}),
    ("f4", (66, 70), {"size": 31, "mode": "wrap", "even": "mean"}),
    ("f8", (9, 9, 17), {"size": 7}),
    ("u2", (20, 130), {"size": 161}),
    ("f8", (3, 4), {"size": 161}),
    ("f4", (50, 20), {"size": 21, "footprint": "disk"}),
    ("u1", (5, 20), {"size": 161, "footprint": "disk"}),
    ("f4", (20, 70), {"footprint": np.eye(35, dtype=bool), "even": "mean"}),
]
PROGRAM_CASES = [
    ("f4", (40, 150), {"size": 5}, "std"),
    ("f4", (170, 70), {"size": (37, 7), "mode": "constant"}, "stability"),
    ("f4", (90, 600), {"size": (35, 101), "mode": "wrap"}, "std"),
    ("u1", (40, 70), {"size": (3, 401)}, "max"),
    ("f4", (140, 200), {"size": 9, "footprint": "disk"}, "mean"),
    ("f4", (70, 70), {"size": 31, "footprint": "disk"}, "min"),
    ("f4", (40, 37), {"size": 13}, "majority"),
    ("u1", (40, 37), {"size": 9}, fields.minority),
    ("u2", (9, 20, 40), {"size": 5, "nodata": 0}, "mean"),
    ("f8", (20, 70), {"size": 171}, lambda window: np.abs(window - window[0, 0]).sum()),
]


def run(dtype, shape, options, function="median"):
    image = noise(shape, dtype)
    image.flat[5] = np.nan if image.dtype.kind == "f" else 0
    tilepipe.window_filter(cupy.asarray(image), function, **options).get()


def encode_tiles(codec, dtype):
    """Differenced, with padding, and with blocks that are stored, coded and constant."""
    image = noise((300, 200, 3), dtype)
    image[100:] %= 3
    array = StoredArray(
        "", image.shape, image.shape, (256, 128, 3), image.dtype, tuple("yxs"), None, 2, False, codec, True
    )
    DeviceEncoder(DeviceMemory(DeviceRunner())).encode(array, cupy.asarray(image))


if __name__ == "__main__":
    cupy.cuda.set_allocator(None)  # the pool's large blocks would hide an overrun
    for case in CASES + PROGRAM_CASES:
        run(*case)
    for dtype in "u1", "u2":
        encode_tiles(Codec("deflate", 1), dtype)
    arrays._backend = CudaBackend(T4)
    for case in CASES[0], CASES[3]:
        run(*case)
    print("ran every kernel")
