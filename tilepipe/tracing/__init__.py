"""Turns a user's NumPy function into a graph, by calling it once on a window that records what is done to it."""
