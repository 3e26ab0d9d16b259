# The node `slurm`. docs/slurm.md says what to edit, and how to make the Secret `vknode-ssh`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
components:
  - ../components/patch-pods
  - ../components/peer-names
  - ../components/secrets
  # Add this one too if pods use `network: pod`.
  # - ../components/pod-network
images:
  - name: vknode
    newName: registry.example/vknode
    newTag: dev
configMapGenerator:
  - name: vknode-slurm
    namespace: vknode
    files: [slurm.yaml]
patches:
  - target: {kind: Deployment, name: vknode}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/args/1, value: --node-name=slurm}
      - {op: replace, path: /spec/template/spec/containers/0/args/2, value: --provider=slurm}
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --provider-config=/etc/vknode/config/slurm.yaml
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: vknode, namespace: vknode}
      spec:
        template:
          spec:
            securityContext:
              fsGroup: 65532 # so that the agent can read the key
            containers:
              - name: vknode
                volumeMounts:
                  - {name: config, mountPath: /etc/vknode/config}
                  - {name: ssh, mountPath: /etc/vknode/ssh}
            volumes:
              - {name: config, configMap: {name: vknode-slurm}}
              - {name: ssh, secret: {secretName: vknode-ssh, defaultMode: 0440}}
