"""Each benchmark is a module with a docstring, `add_arguments(parser)` and `run(arguments)`."""

import argparse
import sys
from importlib import import_module

NAMES = (
    *("median", "windows", "cliffs", "tiers", "launch", "streams"),  # arrays in memory
    *("files", "codecs", "cog", "graphs", "batch", "startup", "memory", "planning", "kills", "timeline"),  # commands
    *("latency", "faults", "scheduler"),  # buckets and clusters
)


def parse(words: list[str]) -> argparse.Namespace:
    """Options that a benchmark does not know become its `flags`, if it has a default for those."""
    parser = argparse.ArgumentParser("python -m benchmarks", description="Measures tilepipe. Each NAME has a --help.")
    benchmarks = parser.add_subparsers(metavar="NAME", required=True)
    for name in [name for name in words[:1] if name in NAMES] or NAMES:
        module = import_module(f"benchmarks.{name}")
        description = str(module.__doc__)
        own = benchmarks.add_parser(name, help=description.splitlines()[0], description=description, allow_abbrev=False)
        own.set_defaults(run=module.run)
        module.add_arguments(own)
    arguments, others = parser.parse_known_args(words)
    if "flags" in arguments:
        arguments.flags = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    return arguments


if __name__ == "__main__":
    arguments = parse(sys.argv[1:])
    arguments.run(arguments)
