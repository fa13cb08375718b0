# Claims on this class get their volume and PV from the controller.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: flexdriver
provisioner: flexdriver/loop # For [backends.NAME]: flexdriver/NAME, or with CSI NAME.flexdriver.io.
reclaimPolicy: Delete
allowVolumeExpansion: true
volumeBindingMode: WaitForFirstConsumer
