"""Checking a configuration against a cluster, without changing anything."""
