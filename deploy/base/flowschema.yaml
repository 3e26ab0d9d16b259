# A ServiceAccount's requests wait in workload-low, behind its own pod writes and those of every
# other account. This puts the heartbeats and the election where a kubelet's heartbeats are.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: vknode
spec:
  priorityLevelConfiguration:
    name: node-high
  matchingPrecedence: 1000 # before the built-in service-accounts, at 9000
  distinguisherMethod:
    type: ByUser
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount:
            name: vknode
            namespace: vknode
      resourceRules:
        - apiGroups: [""]
          resources: [nodes, nodes/status]
          verbs: ["*"]
          clusterScope: true
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          verbs: ["*"]
          namespaces: [kube-node-lease, vknode]
