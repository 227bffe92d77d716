apiVersion: v1
kind: ConfigMap
metadata:
  name: baton-prefill
  namespace: "baton"
  labels:
    app.kubernetes.io/name: "baton"
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/component: prefill
data:
  baton.yaml: |
    cluster-name: baton.baton
    cluster-token-file: /etc/baton/secrets/token
    directory: redis://baton-redis:6379
    directory-password-file: /etc/baton/secrets/redis
    kv-port: 8001
    metrics-port: 9400
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    port: 8000
    served-model-name:
    - HuggingFaceTB/SmolLM2-135M-Instruct
