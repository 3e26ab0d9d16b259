name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0 # the upgrade tests run earlier releases
      - run: sudo .ci/run

  # .ci/run includes `make test-kind`, whose images are stand-ins. This job has kind's own node
  # image, kindnet and the Dockerfile's base. The runner's image has docker, kind and kubectl.
  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    env:
      KUBECONFIG: ${{ github.workspace }}/build/kind.kubeconfig
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Deploy to a cluster with a worker
        run: |
          cat > "$RUNNER_TEMP/kind.yaml" << EOF
          apiVersion: kind.x-k8s.io/v1alpha4
          kind: Cluster
          nodes: [{role: control-plane}, {role: worker}]
          EOF
          make kind-deploy KIND_CONFIG="$RUNNER_TEMP/kind.yaml"
      - name: Run a pod on the virtual node
        run: |
          kubectl run hello --image=example.invalid/hello --overrides='{"spec": {
            "nodeName": "vknode",
            "tolerations": [{"key": "virtual-kubelet.io/provider", "operator": "Exists"}]}}'
          kubectl wait pod/hello --for=condition=Ready --timeout=1m
          kubectl logs hello
      - name: Restart kindnet and kube-proxy beside the virtual node
        run: |
          for name in kindnet kube-proxy; do
            kubectl --namespace=kube-system rollout restart "daemonset/$name"
            kubectl --namespace=kube-system rollout status "daemonset/$name" --timeout=2m
          done
      - name: Replace both agents, and let the new leader finish a deletion
        run: |
          kubectl --namespace=vknode delete pods --all
          kubectl delete pod/hello --timeout=1m
      - if: failure()
        run: |
          kubectl get nodes,pods --all-namespaces --output=wide
          kubectl --namespace=vknode logs --selector=app.kubernetes.io/name=vknode --prefix --tail=200
      - if: always()
        run: make kind-down
