"""This package derives a pod's status from what the provider reports, and publishes it.

Start with `pod.py`, which gives the phase, the conditions and the patch. It builds on the container
statuses of `containers.py`. Neither does any I/O: `publisher.py` writes the result, and the Events.
"""
