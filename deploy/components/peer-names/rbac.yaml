# For slurm, whose pods find each other by the names of Services. See docs/slurm.md.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vknode-peer-names
rules:
  # Check that a pod of this node is all that stands behind a Service.
  - apiGroups: [""]
    resources: [endpoints]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vknode-peer-names
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vknode-peer-names
subjects:
  - kind: ServiceAccount
    name: vknode
    namespace: vknode
