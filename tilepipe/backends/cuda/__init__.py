"""The CUDA back end. `device`, `variants` and `compiler` work without CuPy or a GPU."""
