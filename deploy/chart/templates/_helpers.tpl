{{/* The name of objects outside the release's namespace. A namespace has no dot, so it is unique. */}}
{{- define "vknode.globalName" -}}
vknode.{{ .Release.Namespace }}.{{ .Release.Name }}
{{- end }}

{{- define "vknode.nodeName" -}}
{{ .Values.nodeName | default (list .Release.Name .Release.Namespace | uniq | join "-") }}
{{- end }}

{{- define "vknode.selector" -}}
app.kubernetes.io/name: vknode
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "vknode.labels" -}}
{{ include "vknode.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{/* The agent's --config file. It is JSON, because toYaml would write 1000000 as 1e+06. */}}
{{- define "vknode.settings" -}}
{{- $settings := deepCopy .Values.settings }}
{{- if eq .Values.mode "fleet" }}
  {{- if or (get $settings "manage-nodes") (get $settings "manage-nodes-annotation") }}
    {{- fail "mode: a fleet creates its own Nodes, so use election or single with manage-nodes" }}
  {{- end }}
  {{- if not (or (get $settings "nodes") (get $settings "node-groups")) }}
    {{- $_ := set $settings "nodes" 1000 }}
  {{- end }}
{{- end }}
{{- if and (eq .Values.mode "election") (get $settings "delete-node-on-exit") }}
  {{- fail "settings.delete-node-on-exit: a standby needs the Node, so use the mode single" }}
{{- end }}
{{- if .Values.signedCertificate }}
  {{- if get $settings "tls-cert-file" }}
    {{- fail "signedCertificate: cannot go with settings.tls-cert-file" }}
  {{- end }}
  {{- $_ := set $settings "rotate-server-certificates" true }}
{{- end }}
{{- with .Values.providerConfig }}
  {{- if $.Values.providerConfigSecret.name }}
    {{- fail "providerConfig: cannot go with providerConfigSecret" }}
  {{- end }}
  {{- $_ := set $settings "provider-config" . }}
{{- end }}
{{- toPrettyJson $settings }}
{{- end }}

{{/* Takes our defaults and the user's values, whose keys replace ours. A null removes its key. */}}
{{- define "vknode.overridden" -}}
{{- $result := index . 0 }}
{{- range $key, $value := index . 1 }}
  {{- if kindIs "invalid" $value }}
    {{- $_ := unset $result $key }}
  {{- else }}
    {{- $_ := set $result $key $value }}
  {{- end }}
{{- end }}
{{- toYaml $result }}
{{- end }}

{{- define "vknode.podSecurityContext" -}}
{{- $ours := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- /* OpenShift gives each namespace a range of groups, and refuses any other. */}}
{{- if not (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
  {{- $_ := set $ours "fsGroup" 65532 }}
{{- end }}
{{- include "vknode.overridden" (list $ours .Values.podSecurityContext) }}
{{- end }}

{{- define "vknode.securityContext" -}}
{{- $ours := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true }}
{{- $_ := set $ours "capabilities" (dict "drop" (list "ALL")) }}
{{- include "vknode.overridden" (list $ours .Values.securityContext) }}
{{- end }}

{{/* A role and its binding to the agent. Takes the root, a name, a namespace or "", and rules. */}}
{{- define "vknode.role" -}}
{{- $root := index . 0 }}
{{- $name := index . 1 }}
{{- $namespace := index . 2 }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
{{- $metadata := dict "name" $name "labels" (include "vknode.labels" $root | fromYaml) }}
{{- if $namespace }}
  {{- $_ := set $metadata "namespace" $namespace }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- index . 3 | toYaml | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ $root.Release.Name | quote }}
    namespace: {{ $root.Release.Namespace | quote }}
{{- end }}
