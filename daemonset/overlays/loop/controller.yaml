# Here the controller makes and fences loop devices itself.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: flexdriver-controller
  namespace: flexdriver
spec:
  template:
    spec:
      containers:
        - name: controller
          terminationMessagePath: /tmp/termination-log # By default it would land in the host's /dev.
          securityContext:
            privileged: true
            allowPrivilegeEscalation: true
            capabilities: null
          volumeMounts:
            - {name: dev, mountPath: /dev}
            - {name: volumes, mountPath: /srv/flexdriver}
      volumes:
        - name: dev
          hostPath: {path: /dev}
        - name: volumes # `path` in config.toml.
          hostPath: {path: /srv/flexdriver, type: DirectoryOrCreate}
