{{- $fleet := eq .Values.mode "fleet" }}
{{- $single := eq .Values.mode "single" }}
{{- $secret := .Values.providerConfigSecret }}
apiVersion: apps/v1
kind: {{ ternary "StatefulSet" "Deployment" $fleet }}
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vknode.labels" . | nindent 4 }}
spec:
  replicas: {{ ternary 1 .Values.replicas $single }}
  {{- if $fleet }}
  serviceName: {{ .Release.Name | quote }}
  podManagementPolicy: Parallel
  {{- else if $single }}
  strategy: # with no election, the old agent must stop first
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels: {{- include "vknode.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "vknode.labels" . | nindent 8 }}
      annotations:
        # The agent reads its settings once, so a change has to replace the pods.
        checksum/settings: {{ include "vknode.settings" . | sha256sum | quote }}
        {{- with $secret.name }}
        checksum/secret: {{ lookup "v1" "Secret" $.Release.Namespace . | dig "metadata" "resourceVersion" "" | quote }}
        {{- end }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      enableServiceLinks: false
      {{- with pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      securityContext: {{- include "vknode.podSecurityContext" . | nindent 8 }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms: {{- include "vknode.nodeSelectorTerms" . | nindent 14 }}
        # The standby should outlive the leader's machine.
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "vknode.selector" . | nindent 20 }}
      containers:
        - name: vknode
          image: {{ print .Values.image.repository ":" .Values.image.tag | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            - {{ print "--node-name=" (include "vknode.nodeName" .) (ternary "-$(REPLICA)" "" $fleet) | quote }}
            - {{ print "--provider=" .Values.provider | quote }}
            {{- if eq .Values.mode "election" }}
            - --leader-elect
            {{- end }}
            {{- if $fleet }}
            - --fleet-replica=$(REPLICA)
            {{- end }}
            - --metrics-addr=:10255
            - --config=/etc/vknode/config/settings.yaml
            {{- if $secret.name }}
            - --provider-config=/etc/vknode/provider/config.yaml
            {{- end }}
          env:
            {{- if not (hasKey .Values.settings "node-ip") }}
            - name: VKNODE_NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            {{- end }}
            {{- if $fleet }}
            - name: REPLICA
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: kubelet
              containerPort: {{ get .Values.settings "kubelet-port" | default 10250 }}
            - name: metrics
              containerPort: 10255
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- if .Values.resources }}
            {{- toYaml .Values.resources | nindent 12 }}
            {{- else if $fleet }}
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 1Gi}
            {{- else }}
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
            {{- end }}
          securityContext: {{- include "vknode.securityContext" . | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: vknode-config, mountPath: /etc/vknode/config}
            {{- if $secret.name }}
            - {name: vknode-provider, mountPath: /etc/vknode/provider}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        # Scratch space and the state directory, for providers that use them.
        - name: tmp
          emptyDir:
            sizeLimit: 64Mi
        - name: vknode-config
          configMap:
            name: {{ .Release.Name | quote }}
        {{- if $secret.name }}
        - name: vknode-provider
          secret:
            secretName: {{ $secret.name | quote }}
            items:
              - {key: {{ $secret.key | quote }}, path: config.yaml}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
