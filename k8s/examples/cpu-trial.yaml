# The default model on kind or minikube, in two cores and 4 GiB.
slo: {ttftMs: 10000, tpotMs: 500}
flags:
  kv-cache-size: 256MiB
prefill: &small
  resources:
    requests: {cpu: 100m, memory: 1Gi}
    limits: {memory: 1536Mi}
decode: *small
