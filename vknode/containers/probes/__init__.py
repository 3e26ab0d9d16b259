"""Carries out the probes and lifecycle hooks of containers."""
