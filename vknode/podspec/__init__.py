"""Pure functions of a pod's spec, and of the small values in it. Built-in providers may use them.

The modules do no I/O, and each can be read alone. Start with `containers`, which finds the
containers in a manifest, and `values`, which has the syntax of durations, quantities and labels.
"""
