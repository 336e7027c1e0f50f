# Holds the project and its results, and outlives the job.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: evaltune
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi
