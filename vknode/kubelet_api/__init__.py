"""The kubelet's HTTPS API, which serves kubectl logs, exec, attach, cp, port-forward and top.

Start with `server.py`, which listens, and `routes.py`, which has a handler for each path. A handler
has `auth.py` check its caller, and then hands over to one of these:

- `logs.py` applies the options of `kubectl logs`.
- `commands.py` serves exec and attach, and `forwarding.py` serves port-forward. Both see only the
  channels of `channels.py`, which travel over `websocket.py` or `spdy.py` (with `spdy_frames.py`).
- `usage.py` has the figures for `kubectl top`, and `scrapes.py` those for Prometheus.

The server's certificate is held in `tls.py`. `csr.py` gets one from the cluster, and `distrust.py`
tells the operator what to do when a caller refuses it.
"""
