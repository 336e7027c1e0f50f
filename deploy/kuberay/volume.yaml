# Holds the results where there is no bucket, and outlives the job. See volume-patch.yaml.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: evaltune
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi
