# `make chart` renders this folder from helm/baton. Put your changes in ../kustomization.yaml.
resources:
- baton-dashboard-pools.configmap.yaml
- baton-dashboard-slo.configmap.yaml
- baton-decode.configmap.yaml
- baton-decode.deployment.yaml
- baton-decode.poddisruptionbudget.yaml
- baton-internal.networkpolicy.yaml
- baton-prefill.configmap.yaml
- baton-prefill.deployment.yaml
- baton-prefill.poddisruptionbudget.yaml
- baton-redis.deployment.yaml
- baton-redis.service.yaml
- baton-router.configmap.yaml
- baton-router.deployment.yaml
- baton-router.networkpolicy.yaml
- baton-router.poddisruptionbudget.yaml
- baton-routers.service.yaml
- baton.service.yaml
- baton.serviceaccount.yaml
