"""Graphs that say what to compute from one window. Users' functions and the built-in filters both become one."""
