# DeepSeek-R1 on hosts with eight H100s each: two hosts for each prefill node, and four for each decode node.
# This has only been rendered. It has never run, and its sizes are worked out from the model's config.
# NCCL needs RDMA between the hosts, so add gpu-rdma.yaml, which moves the KV over it too.
model:
  name: deepseek-ai/DeepSeek-R1
  cache:
    claim: {size: 800Gi}
slo: {ttftMs: 5000, ttftMsPer1kTokens: 200, tpotMs: 100}
flags:
  device: cuda
  max-model-len: 32768
  enable-expert-parallel: true
prefill: &host
  # A stage takes one host, so only hidden states cross between the two.
  flags: {nnodes: 2, tensor-parallel-size: 8, pipeline-parallel-size: 2}
  resources:
    requests: {cpu: 64, memory: 512Gi}
    limits: {memory: 512Gi}
  startupSeconds: 3600
decode:
  <<: *host
  # Tensor parallelism would copy the latent KV cache to every GPU, and data parallelism gives each its own.
  # A GPU holds 9 of a layer's 288 slots, which are the 256 experts and 32 copies.
  flags: {nnodes: 4, data-parallel-size: 32, enable-eplb: true, max-num-seqs: 128}
