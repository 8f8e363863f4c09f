"""Each takes pairs of a stream and the size that it should have, and gives the bytes, or None where it is declined."""

import io
import os
import struct
import subprocess
from pathlib import Path

import numpy as np

from tests.codecs.host_build import built
from tilepipe.backends.cuda.codecs.decoders import ALIGNMENT, decode_chunks, decoder_kernel, scratch_bytes

SANITIZERS = "-O1", "-g", "-fsanitize=address,undefined,bounds-strict", "-fno-sanitize-recover=all"


def decoded_under_sanitizers(codec, cases):
    program = built(Path(__file__).with_name("decode_main.cpp"), *SANITIZERS, *decoder_kernel(codec).definitions)
    given = b"".join(struct.pack("3q", len(each), size, scratch_bytes(codec, size)) + each for each, size in cases)
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    ran = subprocess.run(program, input=given, capture_output=True, timeout=600, env=environment)
    assert ran.returncode == 0, ran.stderr.decode()[:3000]
    results = io.BytesIO(ran.stdout)
    return [results.read(size) if results.read(1) == b"\1" else None for _, size in cases]


def decoded_by(runner, codec, cases):
    """A stream reaches the device only after the host build has decoded it under the sanitizers."""
    decoded_under_sanitizers(codec, cases)
    lengths = np.array([(len(stream), size) for stream, size in cases])
    rooms = -(-lengths // ALIGNMENT) * ALIGNMENT
    ends = rooms.cumsum(axis=0)
    chunks = np.stack([ends - rooms, lengths], axis=-1).reshape(-1, 4)
    encoded = b"".join(stream.ljust(room, b"\xee") for (stream, _), room in zip(cases, rooms[:, 0], strict=True))
    decoded, encoded = runner.empty(int(ends[-1, 1])), np.frombuffer(encoded + b"\0", "u1")
    is_decoded = runner.download(decode_chunks(runner, codec, encoded, chunks, decoded))
    decoded = runner.download(decoded)
    return [
        decoded[start : start + size].tobytes() if is_sound else None
        for (_, _, start, size), is_sound in zip(chunks, is_decoded, strict=True)
    ]
