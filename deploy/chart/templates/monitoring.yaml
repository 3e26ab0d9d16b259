{{- $job := print .Release.Namespace "/" .Release.Name }}
{{- with .Values.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $.Release.Name | quote }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "vknode.labels" $ | fromYaml | merge (deepCopy .labels) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "vknode.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ $job | quote }}}
{{- end }}
{{- end }}
{{- with .Values.prometheusRule }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $.Release.Name | quote }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "vknode.labels" $ | fromYaml | merge (deepCopy .labels) | toYaml | nindent 4 }}
spec: {{- $.Files.Get "files/alerts.yaml"
  | replace `job="vknode"` (print "job=" (quote $job))
  | replace "runbook_url: docs/" (print "runbook_url: " (trimSuffix "/" .docsUrl) "/")
  | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- end }}
