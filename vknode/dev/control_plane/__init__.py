"""A real control plane on loopback, for `vknode dev` and for tests.

Start with `plane`, whose `ControlPlane` has the whole story from start to stop. The other modules
are its helpers:

binaries, fetch    find the programs, or download them once
certificates       writes the keys and kubeconfigs
flags              has each component's flags, and adds the user's
ports              chooses the ports
processes          runs the components, and sees that none outlives us
cluster_directory  keeps a cluster across runs
"""
