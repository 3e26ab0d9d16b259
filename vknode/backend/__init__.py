"""The seam between the pods of the cluster and the back end that runs them.

    pods/ ──► PodRunner ──► ProviderClient ──► the provider

Start at `runner.py`, which defines `PodRunner`, the one protocol that `pods/` drives.
`whole_pods.py` implements it for a `Provider`, and `vknode/containers/` for a `ContainerRuntime`.
Both reach the provider through `client.py`, and both follow the rules in `rules/`.
What a provider declares is read once, into the record of `capabilities.py`.

`loading.py` finds a provider's class, and `hosted.py` creates it and keeps it up for the agent.
`poller.py` asks a runner about its runs, and carries every report up to the pod that it concerns.
"""
