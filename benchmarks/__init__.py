"""Measurements of tilepipe, alone and beside other tools. `python -m benchmarks --help` lists them."""
