"""Times `--dry-run` on an empty Zarr of 1,000,000 x 1,000,000 pixels, and a real run up to its first stored tile.

python scripts/check_planning.py --backend cpu

Options go to `tilepipe median`.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import zarr

from tilepipe.checkpoint.run_folder import progress_in


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "in.zarr"), Path(folder, "out.zarr")
        zarr.create_array(source, shape=(10**6, 10**6), chunks=(1024, 1024), dtype="u2")
        command = [sys.executable, "-m", "tilepipe", "median", source, out, "--size", "3", *sys.argv[1:]]
        started = time.perf_counter()
        subprocess.run([*command, "--dry-run"], check=True, stdout=subprocess.DEVNULL)
        print(f"--dry-run: {time.perf_counter() - started:.1f} s", flush=True)
        started = time.perf_counter()
        with subprocess.Popen([*command, "--quiet"]) as process:
            while not (out.exists() and (progress := progress_in(out)) and progress.tiles_done):
                if process.poll() is not None:
                    sys.exit("the run ended early")
                time.sleep(0.05)
            print(f"first tile stored: {time.perf_counter() - started:.1f} s")
            process.terminate()


if __name__ == "__main__":
    main()
