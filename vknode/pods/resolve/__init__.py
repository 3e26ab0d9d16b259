"""Turning a pod manifest and the objects that it names into a `Pod`."""
