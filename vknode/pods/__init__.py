"""Running the pods of the agent's nodes, from the watch to their deletion.

Start at `controller.py`, which puts the parts together, and then read `lifecycle.py`, the pure
function that decides every step of a pod. `reconciler.py` carries those steps out, through a
`PodRunner` of `backend/`. `admission.py` says why a pod may not run, `resolve/` reads what it
refers to, and `status/` writes what it shows.

In this package, `manifest` is the API's dict, `pod` is the resolved `Pod`, and `entry` is a pod's
row in `table.py`.
"""
