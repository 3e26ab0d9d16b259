# No image is published. docs/deploying.md says how to build one.
image:
  repository: vknode
  tag: dev
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The name of the Node, or the start of each Node's name. Unset: RELEASE-NAMESPACE, or RELEASE if
# the two are the same.
nodeName: ""

# The provider's name, or module:Class.
provider: mock
# The provider's own settings.
providerConfig: {}
# In place of providerConfig: a Secret of yours that holds them as a YAML file.
providerConfigSecret:
  name: ""
  key: config.yaml

# Any other flag of `vknode run`, without its dashes. For example:
#   log-level: debug
#   capacity: {cpu: 64, memory: 256Gi}
settings: {}

# election: one replica leads, and the others stand by.
# single:   one replica, for a provider whose workloads live beside the agent.
# fleet:    each replica has nodes of its own: `settings.nodes` of them, or else 1,000.
mode: election
# Not used in the mode `single`.
replicas: 2

# Have the cluster sign the certificate of the kubelet port. kubectl logs and exec need that wherever
# the API server verifies kubelets, as on EKS, k3s and OpenShift. It lets the agent approve requests
# for serving certificates: read docs/security.md first.
signedCertificate: false

rbac:
  # Let the agent read Secrets and create ServiceAccount tokens, for pods that use them.
  # This comes close to cluster-admin: read docs/security.md first.
  secrets: false
  # Let the agent patch pods, so that running jobs outlast its outages. The providers slurm and
  # cluster get this anyway: set it for one of your own that has `survives_outage`.
  patchPods: false
  # Let the agent write EndpointSlices, so that Services reach pods with a network of their own.
  # `network: pod` in providerConfig implies this. Read docs/security.md first.
  podNetwork: false
serviceAccount:
  annotations: {}

# Unset: enough for one node, or for 1,000 in a fleet. A CPU limit would delay heartbeats.
resources: {}
# Variables of the agent, as in a container's spec: OTEL_EXPORTER_OTLP_ENDPOINT, for example.
env: []
# More volumes, such as an SSH key. The pod's fsGroup can read them.
extraVolumes: []
extraVolumeMounts: []

# Each key replaces ours of the same name, and null removes it. Ours meet the restricted Pod Security
# profile. The pod's has `fsGroup: 65532`, except on OpenShift, which chooses a group itself.
podSecurityContext: {}
securityContext: {}

podAnnotations: {}
nodeSelector: {}
tolerations: []
priorityClassName: ""

# These two need the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}
# The alerts look for the job NAMESPACE/RELEASE, which is what the PodMonitor gives.
prometheusRule:
  enabled: false
  labels: {}
  # Where you keep vknode's docs directory, for the alerts' links.
  docsUrl: docs
