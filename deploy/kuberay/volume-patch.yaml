# For a cluster with no bucket: mounts the claim of volume.yaml at /data on the RayJob's head. docs/cluster.md has the steps.
- op: add
  path: /spec/rayClusterSpec/headGroupSpec/template/spec/volumes
  value:
    - name: data
      persistentVolumeClaim: {claimName: evaltune}
- op: add
  path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/volumeMounts
  value:
    - {name: data, mountPath: /data}
