"""The rules that hold alike for a whole pod and for one container. They do no I/O.

`pods/lifecycle.py` applies them to pods, and `containers/` applies them to containers. Change a
rule here, and it changes at both levels. `docs/architecture.md` lists these rules together with
those that have their one home elsewhere, such as deadlines and hints.
"""
