# For a provider whose jobs outlast the agent, such as slurm or cluster. See docs/security.md.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vknode-patch-pods
rules:
  # Take the time limit off a pod's tolerations, so that an outage of the agent does not evict it.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vknode-patch-pods
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vknode-patch-pods
subjects:
  - kind: ServiceAccount
    name: vknode
    namespace: vknode
