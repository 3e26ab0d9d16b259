# For `make kind-deploy`: the image that it loads, and every right, since the cluster is throwaway.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
components:
  - ../components/secrets
images:
  - name: vknode
    newTag: dev
patches:
  - target: {kind: Deployment, name: vknode}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/imagePullPolicy
        value: Never
