"""These name the taints of a node whose agent is away, and write tolerations of them."""

NOT_READY, UNREACHABLE = "node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"


def toleration(key, **more):
    return {"key": key, "operator": "Exists", "effect": "NoExecute", **more}
