# Two chat models and an embedding model behind one URL, on CPUs. A tenth of the new conversations with `chat` go to
# its second version. docs/serving-models.md explains these values.
models:
  chat:
    slo: {ttftMs: 5000, tpotMs: 200}
    versions:
      small: {source: HuggingFaceTB/SmolLM2-135M-Instruct, share: 90}
      large:
        source: HuggingFaceTB/SmolLM2-360M-Instruct
        share: 10
        prefill: {replicas: 0}
  HuggingFaceTB/SmolLM2-135M:
    flags: {max-model-len: 2048}
    prefill: {replicas: 0}
  embed:
    source: sentence-transformers/all-MiniLM-L6-v2
    prefill: {replicas: 0}

# Each version's tokeniser takes memory in every router.
router:
  resources:
    limits: {memory: 2Gi}
