"""A job overrides glibc's settings only in a process that began with those of Dask's nanny."""

import os
import platform
import subprocess
import sys

import pytest

from tilepipe.runtime.allocator import TRIM_VARIABLE

# Prints the page faults of allocating a block again. glibc keeps one that it has seen, unless a threshold is set.
SCRIPT = f"""
import ctypes, os, resource, sys
import numpy as np
from tilepipe.runtime.allocator import keep_freed_memory
ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # PR_SET_THP_DISABLE
os.environ["{TRIM_VARIABLE}"] = "65536"
keep_freed_memory(2**22)
for _ in range(4):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    np.ones(int(sys.argv[1]), np.uint8)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc's variable")
@pytest.mark.parametrize(
    ("first_environment", "size"), [({}, 2**24), ({TRIM_VARIABLE: "65536"}, 2**22)], ids=["a program", "a worker"]
)
def test_freed_memory_is_used_again(first_environment, size):
    environment = {name: value for name, value in os.environ.items() if name != TRIM_VARIABLE} | first_environment
    assert int(subprocess.check_output([sys.executable, "-c", SCRIPT, str(size)], env=environment)) < 100
