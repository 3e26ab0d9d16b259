"""This package keeps the agent's Nodes registered, alive and true to what the provider says.

Start with `nodes.py`, which has what all the nodes of an agent share. It has two subclasses:
`own.py` for Nodes that the agent creates, and `managed.py` for Nodes that others create. Both give
each node a `NodeController` (`controller.py`), which runs three tasks:

- `lease/` renews the Node's Lease, and settles there who may work on the node's pods.
- `polling.py` asks the provider to describe the node. It also has the ping, which all nodes share.
- `status.py` registers the Node and writes its status. `readiness.py`, `desired.py` and `patch.py`
  work out what it writes.

`election.py` comes before all of that: with `--leader-elect`, only the leader runs any nodes.
"""
