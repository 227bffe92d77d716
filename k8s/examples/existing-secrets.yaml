# For GitOps: the chart makes no Secret, so every render is the same. k8s/base is rendered with this file.
clusterToken:
  existingSecret: baton-secrets
redis:
  password:
    existingSecret: baton-secrets
