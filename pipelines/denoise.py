"""Two steps in one pass over an image: a 3 x 3 median against hot pixels, then a disk median against noise.

Usage: python pipelines/denoise.py INPUT OUTPUT
"""

import sys

import tilepipe

STEPS = [
    {"filter": "median", "size": 3},
    {"filter": "median", "size": 9, "footprint": "disk"},
]

if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        report = tilepipe.process(sys.argv[1], sys.argv[2], STEPS)
    except tilepipe.TilepipeError as error:
        sys.exit(str(error))
    print(f"{report['output']}: {report['status']}")
