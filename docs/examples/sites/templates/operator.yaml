{{- $ca := genCA "sites" 365 }}
{{- $host := printf "sites.%s.svc" .Release.Namespace }}
{{- $pair := genSignedCert $host nil (list $host) 365 $ca }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: sites.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Site, plural: sites}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: sites}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: sites}
rules:
  - {apiGroups: [example.com], resources: [sites], verbs: [list, watch, patch]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [deployments], verbs: [create]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: sites}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sites}
subjects:
  - {kind: ServiceAccount, namespace: {{ .Release.Namespace }}, name: sites}
---
apiVersion: v1
kind: Secret
metadata: {name: sites}
type: kubernetes.io/tls
data: {tls.crt: {{ b64enc $pair.Cert }}, tls.key: {{ b64enc $pair.Key }}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: sites}
spec:
  replicas: 2
  selector:
    matchLabels: {app: sites}
  template:
    metadata:
      labels: {app: sites}
    spec:
      serviceAccountName: sites
      securityContext: {runAsNonRoot: true, runAsUser: 65532}
      containers:
        - name: operator
          image: example.com/sites:0.1.0
          command: [kopf, run, /app/sites.py]
          args: [--all-namespaces, --standalone]
          ports: [{name: webhook, containerPort: 9443}]
          readinessProbe: {tcpSocket: {port: webhook}, periodSeconds: 1}
          volumeMounts: [{name: certs, mountPath: /certs}]
        - name: metrics-proxy
          image: example.com/proxy:1.0
      volumes: [{name: certs, secret: {secretName: sites}}]
---
apiVersion: v1
kind: Service
metadata: {name: sites}
spec:
  selector: {app: sites}
  ports: [{port: 443, targetPort: webhook}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: sites}
webhooks:
  - name: check.sites.example.com
    rules: [{apiGroups: [example.com], apiVersions: [v1], resources: [sites], operations: [CREATE]}]
    clientConfig:
      service: {namespace: {{ .Release.Namespace }}, name: sites, path: /check}
      caBundle: {{ b64enc $ca.Cert }}
    sideEffects: None
    admissionReviewVersions: [v1]
