"""File systems that have no locks."""

import os
import shutil
import subprocess
import sys

import pytest

from tests import oracle
from tests.helpers import noise, read_zarr, run_cli

# Answers as such a file system does, for both kinds of lock.
NO_LOCKS = """
#define _GNU_SOURCE
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>
int flock(int file, int operation) { errno = ANSWER; return -1; }
int fcntl(int file, int command, long argument) {
  if ((command >= 5 && command <= 7) || (command >= 36 && command <= 38)) return flock(file, 0);
  return syscall(SYS_fcntl, file, command, argument);
}
int fcntl64(int file, int command, long argument) { return fcntl(file, command, argument); }
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
@pytest.mark.parametrize("answer", ["ENOSYS", "524"])
def test_a_job_runs_without_locks(tmp_path, small_tiff, answer):
    library, out = tmp_path / "no_locks.so", tmp_path / "out.zarr"
    line = ["cc", "-shared", "-fPIC", f"-DANSWER={answer}", "-o", library, "-xc", "-"]
    subprocess.run(line, input=NO_LOCKS, text=True, check=True)
    arguments = "median", small_tiff, out, "--size=3", "--tile=64", "--backend=cpu"
    done = run_cli(*arguments, env={**os.environ, "LD_PRELOAD": str(library)})
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.tif", "no_locks.so", "out.zarr"]
    oracle.assert_same_bits(read_zarr(out), oracle.rank_filter(noise((100, 120)), 3))
