image:
  # Where you pushed the image that Dockerfile.rocm builds.
  repository: draftgate
  tag: ""  # By default the chart's appVersion, with -rocm, -cuda or -cpu as `gpus` says.
  pullSecrets: []

replicas: 2

# Adds replicas while each has over `queueLength` sequences, waiting or running. `replicas` is then
# the least number. The cluster must offer the pods' metric draftgate_queue_length to autoscalers, as
# the Prometheus adapter does.
autoscaling:
  enabled: false
  maxReplicas: 8
  queueLength: 64
  scaleDownSeconds: 900  # How long the queue must stay short before a replica goes.

# The whole deployment file. A change rolls the pods, so edit it to swap a drafter.
# This one is deploy/rocm.yaml: with no K given, `auto`, the lookup and `prediction` are on.
deployment: |
  version: 1
  model: Qwen/Qwen3-8B
  drafter:
    method: dspark
    model: deepseek-ai/dspark_qwen3_8b_block7
  engine:
    reasoning_parser: qwen3
    enable_auto_tool_choice: true
    tool_call_parser: hermes
    gpu_memory_utilization: 0.85
    max_num_batched_tokens: 16384

# Trains the drafter while it serves: see docs/learning.md. The checkpoints go in /data/learnt, unless
# the deployment names a folder. One replica trains and the others follow, so the claim at /data
# must support file locks (flock). Any replica may become the learner, which takes up to 7Gi more
# memory. Leave room for that under a limit, because Kubernetes would kill the whole container.
learn:
  enabled: false

# A job that runs `draftgate tune` on the deployment, with a replica's GPUs of its own. Its log has the
# recommendation, and its files go in /data/tuned. Any change to its settings starts a new one, so
# turn it off again once it has finished.
tune:
  enabled: false
  workload: ""  # By default the deployment's recording.
  args: []  # Such as [--budget=2h, --since=1d].

gpus:
  resource: amd.com/gpu  # Or nvidia.com/gpu.
  count: 1  # For each replica. 0 on a CPU.
  # The numbers of the nodes' video and render groups, if the GPU's files belong to them.
  groups: [44, 109, 110, 992, 993]

resources:
  requests: {cpu: "4", memory: 32Gi}
sharedMemory: 16Gi

# Names of Secrets that you have made. For each of the first two that is empty, the chart makes a
# random key and keeps it over upgrades. `helm template` cannot keep one, so with that, name both.
apiKeySecret: ""  # Its entry `keys` is the key file. A change needs no restart.
metricsKeySecret: ""  # Its entry `key` opens /metrics for the ServiceMonitor, and nothing else.
adminKeySecret: ""  # Its entry `key` turns on /admin/speculation and /admin/drafter.
hubTokenSecret: ""  # Its entry `token`.
noAuth: false  # With true the chart makes no API key, and anyone in reach may use the model.

environment: {}  # Such as VLLM_ROCM_USE_AITER: "1".
envFrom: []  # Such as [{secretRef: {name: storage-credentials}}].

# As in a pod, such as for LoRA adapters or a chat template.
extraVolumes: []
extraVolumeMounts: []

# A PersistentVolumeClaim that every replica can write. With none, each pod downloads for itself.
modelsClaim: ""
# The same for compiled kernels. With none, each pod compiles for itself.
cacheClaim: ""
# The same for recordings and trained drafters, at /data. With none, the chart makes a claim once
# the deployment records, learns or names a path under /data. `helm uninstall` leaves that claim.
dataClaim: ""
dataVolume:
  size: 20Gi
  storageClass: ""  # By default the cluster's own.
  accessMode: ReadWriteMany  # ReadWriteOnce serves if all pods are on one node.

startSeconds: 3600  # For a download, a load and the warm-up.
# A stopping pod serves on until the proxies have dropped it, and then drains.
unlistSeconds: 10
drainSeconds: 60

# A surge needs a spare GPU. With none spare, use maxSurge: 0 and maxUnavailable: 1.
rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
disruptionBudget: {maxUnavailable: 1}

service: {type: ClusterIP, port: 8000}

# Both need the Prometheus operator.
serviceMonitor:
  enabled: auto  # Where the cluster has the operator. Or true, or false.
  labels: {}  # Those that your Prometheus selects by, such as release: kube-prometheus-stack.
alerts: ""  # --set-file alerts=deploy/prometheus/alerts.yml

serviceAccount:
  create: false
  name: ""  # One that exists, or the name of the one to create.
  annotations: {}  # For the one that is created, such as a cloud's role.
  automountToken: false  # Draftgate itself never calls Kubernetes.

podLabels: {}
podAnnotations: {}
priorityClassName: ""
runtimeClassName: ""  # Such as nvidia.
nodeSelector: {}
tolerations: []
affinity: {}
