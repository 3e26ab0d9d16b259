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
    timeout-minutes: 35
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0 # the upgrade tests run the first release
      - run: sudo .ci/run

  # The runner's image has docker, kind and kubectl.
  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    env:
      KUBECONFIG: ${{ github.workspace }}/build/kind.kubeconfig
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: make kind-deploy
      - name: Run a pod on the virtual node
        run: |
          kubectl run hello --image=example.invalid/hello --overrides='{"spec": {"nodeName": "vknode"}}'
          kubectl wait pod/hello --for=condition=Ready --timeout=1m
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
