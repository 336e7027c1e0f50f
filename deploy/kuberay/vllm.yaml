# Serves the agent's model with vLLM on GPU nodes, at http://agent-model:8000/v1, for the workers of rayjob.yaml.
# VALIDATED ONLY: a Kubernetes API server accepts this file, but it has never run. docs/cluster.md has the steps.
#
# It stands beside the Ray cluster, so that a retry of the job does not load the model again.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: agent-model
spec:
  replicas: 1 # one GPU each
  strategy: {type: Recreate} # a rolling update would wait for a spare GPU
  selector:
    matchLabels: &labels {app.kubernetes.io/name: agent-model}
  template:
    metadata:
      labels: *labels
    spec:
      # Otherwise a Service named vllm in this namespace would set VLLM_PORT, which vLLM reads as its own setting.
      enableServiceLinks: false
      automountServiceAccountToken: false
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      # The image's user vllm, who writes as a member of group 0.
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        runAsGroup: 0
        fsGroup: 0
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.33.0
          command: [vllm, serve, Qwen/Qwen3-4B-Instruct-2507]
          args:
            - --port=8000
            - --max-model-len=32768 # the model's full context would not fit a 24 GB GPU
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes # depends on the model
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: evaltune, key: VLLM_API_KEY}
            - name: HF_TOKEN # for a gated model
              valueFrom:
                secretKeyRef: {name: evaltune, key: HF_TOKEN, optional: true}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
          ports:
            - {name: http, containerPort: 8000}
          # Up to 30 minutes to download and load the model.
          startupProbe:
            httpGet: &health {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: *health
            timeoutSeconds: 5
          livenessProbe:
            httpGet: *health
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: "2", memory: 12Gi, ephemeral-storage: 20Gi}
            limits: {nvidia.com/gpu: 1, memory: 24Gi}
          volumeMounts:
            - {name: cache, mountPath: /home/vllm/.cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: cache
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
  progressDeadlineSeconds: 2400
---
apiVersion: v1
kind: Service
metadata:
  name: agent-model
spec:
  selector: {app.kubernetes.io/name: agent-model}
  ports:
    - {name: http, port: 8000, targetPort: http}
