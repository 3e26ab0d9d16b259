# Each object names its own namespace: a `namespace:` here, or in an overlay, would also move the
# Role that belongs in kube-node-lease.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - rbac.yaml
  - flowschema.yaml
  - deployment.yaml
  - disruptionbudget.yaml
labels:
  - pairs:
      app.kubernetes.io/name: vknode
