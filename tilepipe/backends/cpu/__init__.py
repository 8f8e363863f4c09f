"""The CPU back end: Numba kernels that release the GIL."""
