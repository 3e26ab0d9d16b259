"""The addresses inside a pod's own network. Every such pod has the same ones.

They hide the same addresses of the site from the pod, so they are few, and far from where networks
usually begin. Running pods have them in their variables and files, so they may never change.
"""

POD_ADDRESS = "10.251.253.2"
ROUTER_ADDRESS = "10.251.253.1"
"""pasta answers at this address, and the pod's default route leads there."""
PREFIX_LENGTH = 30
NAME_SERVER_ADDRESS = "10.251.253.53"
"""The gateway answers at this address, and the routes to the cluster's Services lead there."""

POD_IPV6_ADDRESS = "fd76:6b6e:6f64::2"
"""On a host with IPv6, the pod's connections to the outside come from this address."""
ROUTER_IPV6_ADDRESS = "fe80::1"
