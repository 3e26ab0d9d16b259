{{- $name := include "vknode.globalName" . }}
{{- $rules := .Files.Get "files/rules.yaml" | fromYaml }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vknode.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{ include "vknode.role" (list . $name "" $rules.agent) }}
{{ include "vknode.role" (list . (print $name ":heartbeat") "kube-node-lease" $rules.heartbeat) }}
{{- if eq .Values.mode "election" }}
{{ include "vknode.role" (list . (print $name ":election") .Release.Namespace $rules.election) }}
{{- end }}
{{- if .Values.rbac.secrets }}
{{ include "vknode.role" (list . (print $name ":secrets") "" $rules.secrets) }}
{{- end }}
{{- if get .Values.settings "delete-node-on-exit" }}
{{ include "vknode.role" (list . (print $name ":delete-node") "" $rules.deleteNode) }}
{{- end }}
