apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vknode.labels" . | nindent 4 }}
data:
  settings.yaml: {{ include "vknode.settings" . | toYaml | indent 2 | trim }}
