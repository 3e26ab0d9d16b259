# For an API server that verifies kubelets' certificates. Read docs/security.md first.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - rbac.yaml
patches:
  - target: {kind: Deployment|StatefulSet, name: vknode}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --rotate-server-certificates
