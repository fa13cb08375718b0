# Claims on this class get their volume and PV from the controller.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: flexdriver
provisioner: flexdriver/loop # The driver's name: flexdriver/NAME for [backends.NAME].
reclaimPolicy: Delete
allowVolumeExpansion: true
volumeBindingMode: WaitForFirstConsumer
