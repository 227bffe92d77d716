apiVersion: v1
kind: ServiceAccount
metadata:
  name: baton
  namespace: "baton"
  labels:
    app.kubernetes.io/name: "baton"
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
automountServiceAccountToken: false
