"""Primitives for tasks that wait on each other. They know nothing of Kubernetes.

Start with `broadcast.py`, which is how nearly every task learns of a change. Then read `queue.py`
and `controller.py`, which give each pod its turn. The other modules stand alone:

- `supervise.py` restarts a task that crashes, and `backoff.py` spaces out any retries.
- `calls.py` puts a deadline on code that may not return, and `generators.py` closes its generators.
- `slots.py` limits how many keys do something at once.
- `leader_deadline.py` and `tenure.py` keep an agent that may have been replaced from acting.
- `wind_down.py` lets work go on for a while after it has been cancelled.
"""
