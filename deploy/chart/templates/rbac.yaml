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
{{- if or .Values.rbac.patchPods (has (.Values.provider | trim | lower) (list "slurm" "cluster")) }}
{{ include "vknode.role" (list . (print $name ":patch-pods") "" $rules.patchPods) }}
{{- end }}
{{- $provider := .Values.provider | trim | lower }}
{{- $network := get .Values.providerConfig "network" | toString | trim | lower }}
{{- if or .Values.rbac.podNetwork (and (has $provider (list "slurm" "process")) (eq $network "pod")) }}
{{ include "vknode.role" (list . (print $name ":pod-network") "" $rules.podNetwork) }}
{{- end }}
{{- $hasDevices := false }}
{{- range get .Values.settings "node-groups" | default list }}
  {{- $hasDevices = or $hasDevices (hasKey . "devices") }}
{{- end }}
{{- if $hasDevices }}
{{ include "vknode.role" (list . (print $name ":devices") "" $rules.devices) }}
{{- end }}
{{- if eq $provider "slurm" }}
{{ include "vknode.role" (list . (print $name ":peer-names") "" $rules.peerNames) }}
{{- end }}
{{- if .Values.signedCertificate }}
  {{- with get .Values.settings "certificate-signer" }}
    {{- $_ := set (last $rules.approveCertificate) "resourceNames" (list (trim .)) }}
  {{- end }}
{{ include "vknode.role" (list . (print $name ":approve-certificate") "" $rules.approveCertificate) }}
{{- end }}
{{- if get .Values.settings "delete-node-on-exit" }}
{{ include "vknode.role" (list . (print $name ":delete-node") "" $rules.deleteNode) }}
{{- end }}
