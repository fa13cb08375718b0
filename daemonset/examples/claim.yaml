apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: example
spec:
  storageClassName: flexdriver
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
