# A training job with the service as a sidecar, which outlives an OOM kill of the job's container. Kubernetes 1.29+.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    metadata:
      labels:
        memwatch: enabled
    spec:
      restartPolicy: Never
      # A Service named memwatch would otherwise set MEMWATCH_PORT and others, which memwatch refuses as misspelt.
      enableServiceLinks: false
      initContainers:
        - name: memwatch
          image: &image registry.invalid/your-training-image:1 # with memwatch installed
          restartPolicy: Always
          command: [memwatch, serve, --listen, "0.0.0.0:21940"] # the pod's address, for Prometheus
          env: &env
            - {name: MEMWATCH_DIR, value: /var/lib/memwatch/state}
            - {name: MEMWATCH_SERVE, value: "0"}
            - name: MEMWATCH_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: MEMWATCH_RUN
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
            # Without this, Prometheus relays the alerts, and they lack their cause and fix.
            # - {name: MEMWATCH_ALERTMANAGER, value: "http://alertmanager-operated.monitoring:9093"}
          ports:
            - {name: memwatch, containerPort: 21940}
          startupProbe:
            httpGet: {path: /healthz, port: memwatch}
            periodSeconds: 1
            failureThreshold: 60
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext: &security
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
            - {name: memwatch, mountPath: /var/lib/memwatch}
            - {name: shm, mountPath: /dev/shm} # holds the step in flight
      containers:
        - name: train
          image: *image
          command: [memwatch, run, python, train.py] # as PID 1 it passes SIGTERM on and reaps orphans
          env: *env
          resources:
            limits: {memory: 64Gi, nvidia.com/gpu: 1}
          securityContext: *security
          volumeMounts: *mounts
      volumes:
        - name: memwatch
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory}
