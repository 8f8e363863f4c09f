"""Paths and URLs, stores, locks and leases, atomic files and retries."""
