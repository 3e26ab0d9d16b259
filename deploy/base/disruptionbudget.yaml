apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vknode
  namespace: vknode
spec:
  maxUnavailable: 1
  # A broken agent must not hold up the drain of a real node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: vknode
