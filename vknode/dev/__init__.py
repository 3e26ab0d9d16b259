"""A whole cluster on this machine: a control plane, an agent, and what charts expect besides."""
