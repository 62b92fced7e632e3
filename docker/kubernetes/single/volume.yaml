apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: corral
spec:
  accessModes: [ReadWriteOnce]
  resources:
    # Downloaded models take most of it.
    requests: {storage: 100Gi}
