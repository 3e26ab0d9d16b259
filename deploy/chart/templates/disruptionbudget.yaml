apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vknode.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  # A broken agent must not hold up the drain of a real node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "vknode.selector" . | nindent 6 }}
