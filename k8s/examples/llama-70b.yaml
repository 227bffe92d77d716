# Llama 3.3 70B on two nodes of four 80 GB GPUs each. This has been rendered, but has never run on GPUs.
# The chart works out the image, the GPUs, the CPUs and the memory from these flags.
model:
  name: meta-llama/Llama-3.3-70B-Instruct
  token: {existingSecret: hugging-face}
  cache:
    claim: {size: 200Gi}
slo: {ttftMs: 2000, ttftMsPer1kTokens: 100, tpotMs: 50}
flags:
  device: cuda
  tensor-parallel-size: 4
