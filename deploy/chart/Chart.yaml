apiVersion: v2
name: vknode
description: A virtual kubelet that makes anything a Kubernetes node.
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.29.0-0"
