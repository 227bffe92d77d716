apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-internal
  namespace: "baton"
  labels:
    app.kubernetes.io/name: "baton"
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/component: internal
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: "baton"
      app.kubernetes.io/instance: "baton"
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: ["redis","encode","prefill","decode","planner"]}]
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: "baton"
              app.kubernetes.io/instance: "baton"
            matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: ["router","encode","prefill","decode"]}]
