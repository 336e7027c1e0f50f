# One run on a Ray cluster of its own. Needs KubeRay 1.6 or later; docs/guides/run-on-a-cluster.md has the steps.
# Change the two lines that are marked.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: evaltune
spec:
  # A pod gets one worker for each of its CPUs, and the autoscaler adds pods until there are 8 workers.
  entrypoint: evaltune-job run /project/agent.yaml --workers 8 -o s3://my-bucket/evaltune # CHANGE: your bucket
  # A retry gets a new cluster, and resumes the run from the bucket.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the head runs the driver and no worker
      template:
        spec:
          # A stop waits for calls in flight. If one can take more than 120 s, raise this and RAY_JOB_STOP_WAIT_TIME_S.
          terminationGracePeriodSeconds: &grace 160
          securityContext: &not-root
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray-head
              image: &image registry.example.com/router:1 # CHANGE: the image that holds your project
              env:
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "150"}
              lifecycle: &drain
                preStop:
                  exec: {command: [evaltune-drain]}
              # Keys stay out of runtimeEnvYAML, which anyone with the cluster's token can read.
              envFrom: &settings
                - secretRef: {name: evaltune} # keys of models and bucket, EVALTUNE_STORAGE, OTEL_EXPORTER_OTLP_HEADERS
                - configMapRef: {name: evaltune, optional: true} # the other OTEL_* settings
              securityContext: &unprivileged
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {cpu: "2", memory: 4Gi}
    workerGroupSpecs:
      - groupName: workers
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: *grace
            securityContext: *not-root
            containers:
              - name: ray-worker
                image: *image
                lifecycle: *drain
                envFrom: *settings
                securityContext: *unprivileged
                resources:
                  requests: {cpu: "2", memory: 3Gi}
                  limits: {cpu: "2", memory: 3Gi}
    enableInTreeAutoscaling: true
    # KubeRay gives its autoscaler and its submitter no security context, so Pod Security `restricted` would refuse them.
    autoscalerOptions:
      securityContext: *unprivileged
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      securityContext: *not-root
      containers:
        - name: ray-job-submitter
          image: *image
          securityContext: *unprivileged
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {cpu: "1", memory: 1Gi}
