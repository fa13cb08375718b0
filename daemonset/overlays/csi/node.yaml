apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: flexdriver-node
  namespace: flexdriver
spec:
  template:
    metadata:
      annotations:
        # The agent runs on the host, from here. It must allow programs to run.
        flexdriver.io/plugin-dir: &dir /var/lib/flexdriver/bin
    spec:
      volumes:
        - {name: plugins, hostPath: {path: *dir}}
      affinity: # Delete this if your masters run pods with volumes.
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: node-role.kubernetes.io/control-plane, operator: DoesNotExist}
                  - {key: node-role.kubernetes.io/master, operator: DoesNotExist}
