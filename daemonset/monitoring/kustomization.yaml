# For the Prometheus Operator: kubectl apply -k daemonset/monitoring
# Add the labels that your Prometheus selects PodMonitors and PrometheusRules by.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: flexdriver
resources:
  - pod-monitor.yaml
  - alerts.yaml
configMapGenerator:
  - name: flexdriver-dashboard
    files: [dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
