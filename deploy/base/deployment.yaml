apiVersion: apps/v1
kind: Deployment
metadata:
  name: vknode
  namespace: vknode
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: vknode
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vknode
    spec:
      serviceAccountName: vknode
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      affinity:
        # An agent on a virtual node would depend on itself, or only pretend to run.
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: type
                    operator: NotIn
                    values: [virtual-kubelet, kwok]
                  - key: vknode/virtual
                    operator: DoesNotExist
        # The standby should outlive the leader's machine.
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: vknode
      containers:
        - name: vknode
          image: vknode # an overlay says where you pushed it
          args:
            - run
            - --node-name=vknode
            - --provider=mock
            - --leader-elect
            - --metrics-addr=:10255
          env:
            - name: VKNODE_NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          ports:
            - name: kubelet
              containerPort: 10250
            - name: metrics
              containerPort: 10255
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi} # none on CPU, since throttling delays heartbeats
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: tmp
              mountPath: /tmp
      volumes:
        # Scratch space and the state directory, for providers that use them.
        - name: tmp
          emptyDir:
            sizeLimit: 64Mi
