"""Joins the pods that have a network of their own to the cluster's Services, through the agent.

Such a pod has no address that the cluster can reach, and no route to the cluster. Its one way in
and out is its gateway (`host/network/`), to which the provider can open a stream.

    a client ──► Service ──► EndpointSlice ──► a port of the agent ──► gateway ──► the pod
    the pod ──► gateway ──► the agent ──► Service

Start at `controller.py`, which keeps a `PodRelay` (`relay.py`) for each such pod. `endpoints.py`
says which EndpointSlices lead to a pod, and `catalogue.py` which Services a pod may reach.
"""
