# ValidatingAdmissionPolicies, which need Kubernetes 1.30.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - agent-policy.yaml
  - inline-volume-policy.yaml
