"""A whole cluster on this machine: a control plane, an agent, and what charts expect besides.

Both `vknode dev` and `vknode.testing.DevCluster` make a `blueprint` from the `settings`, start a
`ControlPlane`, from `control_plane/`, and then enter a `session`. Start with `session`, which runs
the agent and these parts:

kept_nodes, load  put the objects in order before the controllers start; `dump` reads the file
real_pods         runs containers by the mock's rules, with `local_processes` and `pod_tools`
router, egress    lead the connections of the API server and of real pods to where they belong
passing_over      keeps simulated servers harmless, with `webhooks` and `stand_in`
metrics_api       serves `kubectl top` and autoscalers, with the figures from `usage`
services          gives LoadBalancers an address
storage           provisions volumes

They share the helpers in `objects` and `aggregated`.
"""
