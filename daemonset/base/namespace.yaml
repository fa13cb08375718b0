apiVersion: v1
kind: Namespace
metadata:
  name: flexdriver
  labels:
    pod-security.kubernetes.io/enforce: privileged
