apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-decode
  namespace: "baton"
  labels:
    app.kubernetes.io/name: "baton"
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/component: decode
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: "baton"
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: decode
