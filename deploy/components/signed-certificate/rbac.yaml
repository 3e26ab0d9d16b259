apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vknode-approve-certificate
  labels:
    app.kubernetes.io/name: vknode
rules:
  # Approve the agent's own requests, so that a failover needs nobody's help.
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/approval]
    verbs: [update]
  # Do so only for the signers of serving certificates. The second is that of EKS.
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [kubernetes.io/kubelet-serving, beta.eks.amazonaws.com/app-serving]
    verbs: [approve]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vknode-approve-certificate
  labels:
    app.kubernetes.io/name: vknode
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vknode-approve-certificate
subjects:
  - kind: ServiceAccount
    name: vknode
    namespace: vknode
