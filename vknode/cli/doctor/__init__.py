"""`vknode doctor`, which checks a configuration against a cluster, and changes nothing.

Start with `checks`, which goes through what an agent does as it starts. It calls on `permissions`
for RBAC, on `docker` for that provider's engine, and on `surroundings` for the rest of the cluster.
Each check reports a `Finding`, which `command` prints.
"""
