"""Holds a decoder against the host's under the sanitizers: `python -m tests.codecs.fuzz CODEC SECONDS [SEED]`.

A test module takes part with a dictionary `FUZZED`, from the name of a decoder to its `Format`.
"""

import importlib
import itertools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.codecs.decoding import decoded_under_sanitizers

KINDS = "noisy", "smooth", "labels", "constant", "sparse", "random", "skewed", "even", "repeats"


class Format(NamedTuple):
    encode: Callable  # (random, bytes), with any encoder and settings
    reference: Callable  # (stream, size): gives the bytes, or raises
    mend: Callable = lambda stream, size: (stream, size)  # so that the size or a checksum does not hide all damage


def content(random, kind, size):
    count = size // 2 + 1
    y, x = np.divmod(np.arange(count), 512)
    wave = lambda: 2000 + 1800 * np.sin(x / 40) * np.cos(y / 55)  # noqa: E731
    values = {
        "noisy": lambda: wave() + random.normal(0, 8, count),
        "smooth": lambda: wave() / 8,
        "labels": lambda: (x + y // 3) // 70 + 300 * (y // 45),
        "constant": lambda: np.full(count, random.choice([0, 257, 1000])),
        "sparse": lambda: 100 * (random.random(count) < 0.01),
        "random": lambda: random.integers(0, 2**16, count),
        "skewed": lambda: random.geometric(0.4, count) + 256 * random.geometric(0.05, count),  # long Huffman codes
        "even": lambda: random.integers(0, 2**16, count) & 0x7F7F,  # Huffman codes of nearly one length
        "repeats": lambda: np.resize(random.integers(0, 2**16, int(2 ** random.uniform(0, 14))), count),
    }[kind]()
    return values.astype("<u2").tobytes()[:size]


def damaged(random, stream, size):
    """Headers and ends are hit more often than the rest."""
    data = bytearray(stream)
    for _ in range(random.geometric(0.7)):
        near = int(len(data) * random.random() ** 4)
        at, other = (near, len(data) - near, random.integers(len(data) + 1))[random.integers(3)], near
        run, how = int(2 ** random.uniform(0, 8)), random.integers(9)
        if how < 3:
            data[at : at + 1] = bytes(byte ^ 1 << int(random.integers(8)) for byte in data[at : at + 1])
        elif how == 3:
            del data[at : random.choice([at + run, len(data)])]
        elif how == 4:
            data[at : at + run] = bytes(run)
        elif how == 5:
            data[at : at + run] = random.bytes(run) if run % 4 else b"\xff" * run
        elif how == 6:
            data[at : at + random.choice([0, run])] = stream[other : other + run]
        elif how == 7:
            data += bytes(run % 9)
        else:
            size = max(1, size + int(random.choice([-run, -1, 1, run])))
    return bytes(data), size


def trials(random, format, count, most_bytes=2**15):
    """Gives sound cases, their bytes, and nine damaged cases for each. Most are small."""
    sizes = (most_bytes ** random.random(count)).astype(int).tolist()
    contents = [content(random, random.choice(KINDS), size) for size in sizes]
    sound = [(bytes(format.encode(random, each)), len(each)) for each in contents]
    spoiled = [damaged(random, *case) for case in sound for _ in range(9)]
    return sound, contents, [format.mend(*case) if number % 3 else case for number, case in enumerate(spoiled)]


def assert_agrees(format, cases, results):
    """What was declined is never wrong."""
    for (stream, size), result in zip(cases, results, strict=True):
        try:
            assert result is None or result == bytes(format.reference(stream, size))
        except Exception as error:
            raise AssertionError(f"wrongly accepted for {size} bytes: {stream.hex()}") from error


def main(codec, seconds, first_seed="1"):
    paths = [each for each in Path(__file__).parent.glob("test_*.py") if "FUZZED" in each.read_text()]
    modules = [importlib.import_module(f"tests.codecs.{each.stem}") for each in paths]
    (format,) = [each.FUZZED[codec] for each in modules if codec in each.FUZZED]
    start, count, accepted = time.monotonic(), 0, 0
    for seed in itertools.count(int(first_seed)):
        sizes = (300, 2**12) if seed % 4 else (100, 2**17)
        sound, contents, spoiled = trials(np.random.default_rng(seed), format, *sizes)
        results = decoded_under_sanitizers(codec, sound + spoiled)
        assert results[: len(sound)] == contents, "a sound stream was declined or misread"
        assert_agrees(format, spoiled, results[len(sound) :])
        count, accepted = count + len(results), accepted + sum(each is not None for each in results[len(sound) :])
        spent = time.monotonic() - start
        print(f"seed {seed} passed: {spent:.0f} s, {count:,} cases, {accepted:,} changed but still sound", flush=True)
        if spent > float(seconds):
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
