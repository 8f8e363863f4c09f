"""Checks a finished output, and repairs it."""
