# A pod for `kubectl cp` to and from the volume. Delete it before the job starts: one node holds the volume.
apiVersion: v1
kind: Pod
metadata:
  name: evaltune-files
spec:
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
    seccompProfile: {type: RuntimeDefault}
  terminationGracePeriodSeconds: 1
  containers:
    - name: files
      image: registry.example.com/router:1
      command: [sleep, infinity]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: data, mountPath: /data}
  volumes:
    - name: data
      persistentVolumeClaim:
        claimName: evaltune
