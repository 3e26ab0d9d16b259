# Gives the agent's heartbeats and election the priority that a kubelet's heartbeats have.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: {{ include "vknode.globalName" . | quote }}
  labels: {{- include "vknode.labels" . | nindent 4 }}
spec:
  priorityLevelConfiguration:
    name: node-high
  matchingPrecedence: 1000
  distinguisherMethod:
    type: ByUser
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount:
            name: {{ .Release.Name | quote }}
            namespace: {{ .Release.Namespace | quote }}
      resourceRules:
        - apiGroups: [""]
          resources: [nodes, nodes/status]
          verbs: ["*"]
          clusterScope: true
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          verbs: ["*"]
          namespaces: [kube-node-lease, {{ .Release.Namespace | quote }}]
