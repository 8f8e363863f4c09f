"""Times `--dry-run` on an empty Zarr of 1,000,000 x 1,000,000 pixels, and a real run up to its first stored tile.

Options go to `tilepipe median`.
"""

import argparse
import subprocess
import sys
import time

import zarr

from benchmarks.commands import temporary_folder, tilepipe_command
from tilepipe.checkpoint.run_folder import progress_in


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(flags=[])


def run(arguments: argparse.Namespace) -> None:
    with temporary_folder() as folder:
        source, out = folder / "in.zarr", folder / "out.zarr"
        zarr.create_array(source, shape=(10**6, 10**6), chunks=(1024, 1024), dtype="u2")
        command = tilepipe_command("median", source, out, "--size", 3, *arguments.flags)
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
