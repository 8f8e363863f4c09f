"""What to compute: frozen, picklable descriptions of filter steps."""
