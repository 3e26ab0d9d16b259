{{/*
Where the agent may run. On a virtual node it would depend on itself, or only pretend to run.

A Node that others create gets the label vknode/virtual once an agent serves it. To avoid it before
that too, a Node must also fail one requirement of the selector in manage-nodes.
*/}}
{{- define "vknode.nodeSelectorTerms" -}}
{{- $real := list
  (dict "key" "type" "operator" "NotIn" "values" (list "virtual-kubelet" "kwok"))
  (dict "key" "vknode/virtual" "operator" "DoesNotExist") }}
{{- $terms := list }}
{{- /* With an annotation as well, the labels alone may match real Nodes. */}}
{{- if not (get .Values.settings "manage-nodes-annotation") }}
  {{- range regexFindAll `[^,(\s][^,(]*(\([^)]*\))?` (get .Values.settings "manage-nodes") -1 }}
    {{- $opposite := include "vknode.opposite" (trim .) | fromYaml }}
    {{- $terms = append $terms (dict "matchExpressions" (append $real $opposite)) }}
  {{- end }}
{{- end }}
{{- $terms | default (list (dict "matchExpressions" $real)) | toYaml }}
{{- end }}

{{/* The expression that matches what one requirement, such as a=b or "a notin (b,c)", does not. */}}
{{- define "vknode.opposite" -}}
key: {{ regexFind `[^\s=!(]+` . | quote }}
{{- if regexMatch `[=(]` . }}
operator: {{ regexMatch `!=|(?i)\snotin\s*\(` . | ternary "In" "NotIn" }}
values: {{ regexReplaceAll `^.*[=(]|\)|\s` . "" | splitList "," | toJson }}
{{- else }}
operator: {{ hasPrefix "!" . | ternary "Exists" "DoesNotExist" }}
{{- end }}
{{- end }}
