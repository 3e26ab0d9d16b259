# More nodes than one machine can run: each replica has a fleet named after its own pod.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - statefulset.yaml
# The pods are those of the base's Deployment, which is then left out.
replacements:
  - source: {kind: Deployment, name: vknode, fieldPath: spec.template}
    targets:
      - select: {kind: StatefulSet}
        fieldPaths: [spec.template]
patches:
  - target: {kind: Deployment, name: vknode}
    patch: |
      - op: add
        path: /metadata/annotations
        value: {config.kubernetes.io/local-config: "true"}
      - op: replace
        path: /spec/template/spec/containers/0/args
        value: [run, --nodes=1000, --provider=mock, --metrics-addr=:10255]
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: VKNODE_NODE_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value:
          name: VKNODE_FLEET_REPLICA
          valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
      - op: replace
        path: /spec/template/spec/containers/0/resources
        value: {requests: {cpu: 500m, memory: 512Mi}, limits: {memory: 1Gi}}
