"""The kubelet's HTTPS API, which serves kubectl logs, exec, attach, cp, port-forward and top."""
