apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gpt
spec:
  accessModes: [ReadWriteOnce]  # enough for pods of one node; more nodes need ReadWriteMany
  resources:
    requests: {storage: 1Gi}
