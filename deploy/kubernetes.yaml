# A scheduler, two servers with data folders, and an indexed job of four workers. First make the token:
#
#   head -c 32 /dev/urandom | base64 | kubectl create secret generic pinion --from-file=token=/dev/stdin
#
# Build the image from Containerfile, and load it into each node, as "kind load docker-image" does. Or push it
# to a registry of yours, put its full name in each "image:" below, and take out the "imagePullPolicy:" lines.
#
# A pod cannot set its memlock limit, but root with IPC_LOCK is not bound by it. Without those
# two, Pinion works within the node's limit. For RDMA, also ask for your device plugin's resource.

# Pods that start after this service learn its address from Kubernetes, and need no --scheduler.
apiVersion: v1
kind: Service
metadata:
  name: pinion-scheduler
spec:
  selector: {app: pinion-scheduler}
  ports:
    - {name: scheduler, port: 7070}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pinion-scheduler
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: pinion-scheduler}
  template:
    metadata:
      labels: {app: pinion-scheduler}
    spec:
      containers:
        - name: scheduler
          image: localhost/pinion:local
          imagePullPolicy: Never
          args: [scheduler, "--listen=:7070", --workers=4, --servers=2, "--metrics=:9470"]
          env:
            - name: PINION_TOKEN
              valueFrom:
                secretKeyRef: {name: pinion, key: token}
          readinessProbe:
            httpGet: {path: /readyz, port: 9470}
---
apiVersion: v1
kind: Service
metadata:
  name: pinion-server
spec:
  clusterIP: None
  selector: {app: pinion-server}
  ports:
    - {name: metrics, port: 9470}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pinion-server
spec:
  serviceName: pinion-server
  replicas: 2
  # No server is ready until all are there.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: pinion-server}
  template:
    metadata:
      labels: {app: pinion-server}
    spec:
      # The time for the last checkpoint.
      terminationGracePeriodSeconds: 1800
      containers:
        - name: server
          image: localhost/pinion:local
          imagePullPolicy: Never
          args: [server, --data=/data, "--metrics=:9470"]
          env:
            - name: PINION_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - name: PINION_TOKEN
              valueFrom:
                secretKeyRef: {name: pinion, key: token}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
          readinessProbe:
            httpGet: {path: /readyz, port: 9470}
          livenessProbe:
            httpGet: {path: /healthz, port: 9470}
            timeoutSeconds: 15
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
# Put your own image and command here. Each pod's rank is its index.
apiVersion: batch/v1
kind: Job
metadata:
  name: pinion-worker
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  template:
    spec:
      restartPolicy: OnFailure
      containers:
        - name: worker
          image: localhost/pinion:local
          imagePullPolicy: Never
          command: [bench, pushpull]
          env:
            - name: PINION_TOKEN
              valueFrom:
                secretKeyRef: {name: pinion, key: token}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
