"""Talking to the API server. Kubernetes' objects are plain dicts.

Start with `connection.py`, which makes the clients, and `client.py`, which sends their requests and
raises what is in `errors.py`. The rest falls into four groups:

- Where to connect, and as whom: `kubeconfig.py`, `credentials.py` and `proxies.py`.
- The transport under a client: `pool.py`, with `library.py` and `socks.py`.
- What is built on a client: `informer.py` keeps a copy of a collection, `events.py` records Events,
  and `cluster.py` finds out which cluster this is.
- Pure functions of objects: `objects.py`, `conditions.py` and `node_selector.py`.
"""
