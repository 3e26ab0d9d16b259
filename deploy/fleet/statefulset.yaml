apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: vknode
  namespace: vknode
  labels:
    app.kubernetes.io/name: vknode
spec:
  replicas: 2
  serviceName: vknode
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: vknode
  template: {} # from the base's Deployment
