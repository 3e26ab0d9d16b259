"""Deriving a pod's status from what the provider reports, and publishing it."""
