apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: memwatch
spec:
  selector:
    matchLabels:
      memwatch: enabled
  podMetricsEndpoints:
    - port: memwatch
      interval: 15s
