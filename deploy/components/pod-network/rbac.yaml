# For `network: pod` on process or slurm. See docs/security.md.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vknode-pod-network
rules:
  # Lead Services to the agent's relay, and find what stands behind the Services that pods call.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vknode-pod-network
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vknode-pod-network
subjects:
  - kind: ServiceAccount
    name: vknode
    namespace: vknode
