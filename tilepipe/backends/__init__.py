"""How to compute one tile, on a CPU or a CUDA device."""
