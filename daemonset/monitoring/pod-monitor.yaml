apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: flexdriver-controller
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: flexdriver, app.kubernetes.io/component: controller}
  podMetricsEndpoints:
    - port: http
