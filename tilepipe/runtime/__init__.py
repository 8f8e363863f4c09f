"""Carries out plans, on threads or on a cluster."""
