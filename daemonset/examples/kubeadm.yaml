# For kubeadm, not kubectl: merge this into your ClusterConfiguration. It lets
# kube-controller-manager see the driver.
# Before Kubernetes 1.31 the version is v1beta3, and extraArgs is a map from name to value.
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
controllerManager:
  extraArgs:
    - name: flex-volume-plugin-dir
      value: /usr/libexec/kubernetes/kubelet-plugins/volume/exec
  extraVolumes:
    - name: flexvolume-dir
      hostPath: /usr/libexec/kubernetes/kubelet-plugins/volume/exec
      mountPath: /usr/libexec/kubernetes/kubelet-plugins/volume/exec
      pathType: DirectoryOrCreate
