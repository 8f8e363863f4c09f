import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT

CLEAN = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "0 hazards displayed (0 errors, 0 warnings)"}


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="compute-sanitizer is not on the PATH")
@pytest.mark.parametrize("tool", CLEAN)
def test_every_kernel_family_is_clean(tool):
    command = ["compute-sanitizer", "--tool", tool, sys.executable, "-m", "tests.backends.every_kernel"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert "ran every kernel" in result.stdout, result.stdout + result.stderr
    assert CLEAN[tool] in result.stdout, result.stdout
