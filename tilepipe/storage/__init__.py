"""Paths, locks, atomic files and retries, on local and shared file systems."""
