# These permissions come close to cluster-admin. Read docs/security.md before you grant them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vknode-secrets
rules:
  # Read, by name, those that a pod's environment, volumes and imagePullSecrets refer to.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
  # Give a pod the token of its ServiceAccount.
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vknode-secrets
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vknode-secrets
subjects:
  - kind: ServiceAccount
    name: vknode
    namespace: vknode
