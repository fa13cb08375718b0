# One for each backend.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: example.flexdriver.io # NAME.flexdriver.io for [backends.NAME].
spec:
  attachRequired: true # Without it, Kubernetes would run one volume on two nodes.
  fsGroupPolicy: File
  volumeLifecycleModes: [Persistent]
