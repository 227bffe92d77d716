# One GPU for each prefill node and two for each decode node, with KV over TCP. This has never run on GPUs.
model:
  name: meta-llama/Llama-3.1-8B-Instruct
  token: {existingSecret: hugging-face}
  cache:
    claim: {size: 50Gi}
slo: {ttftMs: 2000, ttftMsPer1kTokens: 50, tpotMs: 30}
# For the same tokens every time, add `deterministic: true`.
flags:
  device: cuda
prefill: &gpu
  topologySpreadConstraints: [{maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway}]
decode:
  <<: *gpu
  flags: {tensor-parallel-size: 2}
planner:
  enabled: true
  flags: {startup-time: 300}
  # A GPU pool stops a pod before it starts the next, so it needs two to keep serving.
  decode: {min: 2, max: 8}
