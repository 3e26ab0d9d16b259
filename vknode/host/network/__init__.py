"""A pod's own network, made with no privileges. The `process` provider and Slurm's jobs share it.

Each such pod has a *gateway*: a small program beside it that holds its network namespace, and that
outlives the agent. `protocol.py` says what the gateway can be asked, and `client.py` asks it. The
agent's side, which knows the cluster's Services, is `vknode/services/`.

    handle.py, launch.py                start, find and stop a gateway, for `host/runtime.py`
    main.py                             is the gateway itself, which needs only Python
    links.py, holders.py, addresses.py  make its namespaces, and their ways out
    outbound.py, streams.py             relay the pod's connections
    name_server.py, dns_messages.py     answer its DNS queries
"""
