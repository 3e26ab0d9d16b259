# The agent's permissions. deploy/base/rbac.yaml says what each is for.
agent:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, create, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [""], resources: [services], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get]}
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [get]}
  - {apiGroups: [certificates.k8s.io], resources: [clustertrustbundles], verbs: [get, list]}
  - {apiGroups: [storage.k8s.io], resources: [csidrivers], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [create, get]}
heartbeat:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
election:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update]}
secrets:
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
  - {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create]}
patchPods:
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
podNetwork:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch, create, update, delete]}
devices:
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, create, update, delete]}
peerNames:
  - {apiGroups: [""], resources: [endpoints], verbs: [get]}
approveCertificate:
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests/approval], verbs: [update]}
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [kubernetes.io/kubelet-serving, beta.eks.amazonaws.com/app-serving]
    verbs: [approve]
deleteNode:
  - {apiGroups: [""], resources: [nodes], verbs: [delete]}
