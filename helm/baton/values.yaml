# docs/kubernetes.md is the guide. values.schema.json refuses a key that is not known.

nameOverride: ""
fullnameOverride: ""

# In a clone, build the images with `make image`. A published chart names the images that were published with it.
image:
  repository: baton
  tag: ""  # the default is the chart's appVersion
  digest: ""  # sha256:..., instead of the tag
  pullPolicy: IfNotPresent
# Nodes with `device: cuda` run this one. Its repository is by default the same as above. Its tag is the appVersion with
# -cuda. But if `image` has a tag or a digest and this has none, they take that of `image`.
cudaImage:
  repository: ""
  tag: ""
  digest: ""
imagePullSecrets: []

# Every object and every pod gets these.
commonLabels: {}
# Further objects for the release, as maps or as text. They are rendered as templates.
extraObjects: []

# Wherever a volume is set below, give either `volume`, which is any volume source, such as
# {persistentVolumeClaim: {claimName: models}}, or a `claim.size`, and the chart makes the claim.
# Pods on several machines can share a claim only if it is ReadWriteMany.
model:
  # The name on the hub, and in the API. Unless `models` has entries, the default is HuggingFaceTB/SmolLM2-135M-Instruct.
  name: ""
  revision: ""
  # Each secret is either a `value`, or the `key` of an `existingSecret`.
  token:
    value: ""
    existingSecret: ""
    key: hf-token
  # Where the hub's files are kept. By default each pod downloads its own.
  cache:
    volume: {}
    claim:
      size: ""
      storageClassName: ""
      accessModes: [ReadWriteMany]
  # Or a volume that holds the model, at `path` within it. Then the hub is never asked.
  folder:
    volume: {}
    path: ""

# Several models behind one URL, by their names in the API. docs/serving-models.md is the guide. An entry may have:
#   source: its name on the hub, if that is another
#   revision, folder, lora: as above and below, for this model alone
#   slo, flags, encode, prefill, decode, planner: values that go before the top-level ones
#   placement: auto, remote or local
#   versions: by their labels, each with a `share` of the traffic and any of the above but slo and placement
models: {}

# PEFT adapters, which requests choose by `model`.
lora:
  modules: {}  # by name: a repository on the hub or, if there is a `volume`, a path within it
  volume: {}
  maxLoras: null  # the most in a node's memory at once

# KV that the nodes share, and that outlives them. It is off until it has a volume.
kvStore:
  size: 10GiB  # the store takes less if its volume is smaller
  volume: {}
  claim:
    size: ""
    storageClassName: ""
    accessModes: [ReadWriteMany]

slo:
  ttftMs: null
  ttftMsPer1kTokens: null
  tpotMs: null

# Separate several with commas. With none, anything in the cluster may use the API.
apiKeys:
  value: ""
  existingSecret: ""
  key: api-keys

# The text of an --api-keys-file, with each team's key, models and limits. A change to it restarts no pod.
apiKeysFile:
  value: ""
  existingSecret: ""
  key: api-keys.yaml

# Where responses, files and batches are kept: on a volume that the routers share, or in a Redis that persists.
# With neither, nothing is stored. A claim that the chart makes outlives the release.
state:
  volume: {}
  claim:
    size: ""
    storageClassName: ""
    accessModes: [ReadWriteMany]
  redisUrl: ""  # with no password in it
  password:
    value: ""
    existingSecret: ""
    key: state-password

# An ingress, an httpRoute, a NodePort or a LoadBalancer needs keys, unless this says that the API is meant to be
# open, or that something in front of it checks callers.
allowUnauthenticated: false

# What nodes ask of callers. By default it is made at the install, and kept by upgrades.
clusterToken:
  value: ""
  existingSecret: ""
  key: cluster-token

# Flags of `baton router`, `encode`, `prefill` and `decode`, without the dashes, as in {max-model-len: 4096}.
# Each process takes those that it knows. A pool's own `flags` go before these.
flags: {}

router:
  # With null, the Deployment starts at 1 and keeps whatever size it is scaled to. A number pins it.
  replicas: null
  flags: {}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  # How long a pod may take to fetch and load what it needs.
  startupSeconds: 300
  # A process drains for at most 300 s.
  terminationGracePeriodSeconds: 330
  # By default a new pod starts before an old one stops, except in a pool with GPUs.
  strategy: {}
  disruptionBudget:
    enabled: true
    maxUnavailable: 1
  # A plain HorizontalPodAutoscaler. Without `metrics`, it aims at this share of the CPU request.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    targetCPUUtilizationPercentage: 70
    metrics: []
    behavior: {}
    # A KEDA ScaledObject in its place. Without `triggers`, it asks Prometheus for the running and waiting sequences.
    keda: {enabled: false, prometheusUrl: "", sequencesPerReplica: 500, triggers: []}
  # These containers run before the main one, and beside it.
  initContainers: []
  sidecars: []
  # These are as in a pod's spec, and every component has them.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []  # one with no labelSelector gets the pool's
  priorityClassName: ""
  runtimeClassName: ""
  env: []  # here, in volumes and in volumeMounts, an item replaces the chart's of that name or path
  envFrom: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  podLabels: {}
  podSecurityContext: &podSecurityContext
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  securityContext: &securityContext
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}

# Every pool also takes each of the router's keys. An embedding model or a reranker needs `prefill.replicas: 0`.
# With `nnodes` in its flags, a replica is a group of that many pods, and the values of a pod apply to each of them.
prefill: &pool
  replicas: null
  flags: {}
  # With GPUs, `auto` is 1 CPU and 4Gi, plus 2 CPUs and 8Gi for each worker, plus any swap-space. Otherwise it is 1 CPU and 2Gi.
  # On CPUs, a node's KV cache takes half of what the weights leave of the memory limit. It computes
  # with as many threads as its CPU limit, or else its request. Raise the memory request and limit together.
  resources:
    requests: {cpu: auto, memory: auto}
    limits: {memory: auto}
  # With `device: cuda` in its flags, a pod asks for one of these for each worker, unless its limits name a GPU.
  gpuResource: nvidia.com/gpu
  # /dev/shm, which counts as memory only as it fills. The default is 128Mi for each worker, or 1Gi with a GPU, and at least 1Gi.
  sharedMemory: null
  startupSeconds: 1800
  terminationGracePeriodSeconds: 330
  disruptionBudget:
    enabled: true
    maxUnavailable: 1
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    targetCPUUtilizationPercentage: 70
    keda: {enabled: false, prometheusUrl: "", sequencesPerReplica: 32, triggers: []}
  podSecurityContext: *podSecurityContext
  securityContext: *securityContext

decode: *pool

# An optional pool that runs only a vision model's tower. Without it, the node that computes a prompt encodes its images.
encode:
  <<: *pool
  enabled: false

# Sizes both pools from the load, the nodes' cost models and the SLO.
planner:
  enabled: false
  dryRun: false
  prefill: {min: 1, max: 4}
  decode: {min: 1, max: 4}
  flags: {}  # such as window and scale-down-delay; see `baton planner --help`
  resources:
    requests: {cpu: 20m, memory: 192Mi}
    limits: {memory: 512Mi}
  podSecurityContext: *podSecurityContext
  securityContext: *securityContext

# Where routers find nodes. It holds nothing that heartbeats cannot rebuild, so it has no volume.
redis:
  externalUrl: ""  # redis://host:6379/0 or rediss://..., with no password in it, instead of the bundled one
  # The bundled one gets a password at the install, unless one is given.
  password:
    value: ""
    existingSecret: ""
    key: redis-password
  image:
    repository: redis
    tag: "7.2-alpine"
    digest: ""
    pullPolicy: IfNotPresent
  maxMemory: 64mb
  resources:
    requests: {cpu: 20m, memory: 32Mi}
    limits: {memory: 128Mi}
  podSecurityContext: *podSecurityContext
  securityContext: *securityContext

service:
  type: ClusterIP
  port: 8000
  annotations: {}

# This and httpRoute expose only the API's paths.
ingress:
  enabled: false
  className: ""
  host: ""  # with none, it takes every host
  tlsSecretName: ""
  # They suit long streams, and the files of batches. Traefik needs none.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-body-size: 201m

httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []
  annotations: {}
  # 0s lifts a gateway's time limit, which would cut long responses off. Set it to null for GKE, which rejects the field.
  timeouts: {request: 0s}

# Only this release's pods reach its nodes and its Redis.
networkPolicy:
  enabled: true
  routerFrom: []  # who may reach the routers, Prometheus included; by default anyone
  nodeMetricsFrom: []  # who may reach the nodes' own metrics ports; by default nobody

# That of the routers and nodes. It has no rights, and its token is not mounted.
serviceAccount:
  existingName: ""  # With this, the chart makes none.
  annotations: {}

monitoring:
  scrapeAnnotations: true  # left out with a serviceMonitor, so that nothing counts twice
  # ConfigMaps for Grafana's sidecar
  dashboards:
    enabled: true
    labels: {grafana_dashboard: "1"}
    annotations: {}
  # These two need the Prometheus operator.
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
