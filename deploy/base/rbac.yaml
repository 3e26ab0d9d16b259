apiVersion: v1
kind: ServiceAccount
metadata:
  name: vknode
  namespace: vknode
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vknode
rules:
  # Register the Node, notice changes to it, and keep its labels and annotations.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, create, patch]
  # Report its conditions, capacity and addresses.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # Learn of the pods that are bound to it, and finish their deletion once they have stopped.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
  # Report their phase, conditions and containers.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # Show failures in `kubectl describe`, and raise the count of one that repeats.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  # Tell clusters apart by the UID of default/kubernetes, and give pods their service variables.
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch]
  # Read, by name, those that a pod's environment and volumes refer to, and the cluster's client CA.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get]
  # Read, by name, a pod's claims and their volumes, for a provider that mounts them on its host.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  # Read the certificates that a pod's clusterTrustBundle volumes ask for.
  - apiGroups: [certificates.k8s.io]
    resources: [clustertrustbundles]
    verbs: [get, list]
  # For the strict mock, see whether a pod's inline CSI volumes and its devices could be had.
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  # Learn who calls the kubelet port with a token.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  # Learn whether they may.
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  # With --rotate-server-certificates, ask for that port's certificate. Approval is not included.
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [create, get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vknode
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vknode
subjects:
  - kind: ServiceAccount
    name: vknode
    namespace: vknode
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vknode-heartbeat
  namespace: kube-node-lease
rules:
  # Renew the Node's Lease, which is its heartbeat.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vknode-heartbeat
  namespace: kube-node-lease
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: vknode-heartbeat
subjects:
  - kind: ServiceAccount
    name: vknode
    namespace: vknode
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vknode-election
  namespace: vknode
rules:
  # Elect a leader. Standbys watch the Lease, so that they take over as soon as it is released.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vknode-election
  namespace: vknode
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: vknode-election
subjects:
  - kind: ServiceAccount
    name: vknode
    namespace: vknode
