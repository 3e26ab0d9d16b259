apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-migrate
  annotations: {helm.sh/hook: pre-install}
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - {name: migrate, image: "redis:7", command: [redis-server, --version]}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-ping
  annotations: {helm.sh/hook: test}
spec:
  restartPolicy: Never
  containers:
    - {name: ping, image: "redis:7", command: [redis-cli, -h, {{ .Release.Name }}, ping]}
