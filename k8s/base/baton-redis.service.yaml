apiVersion: v1
kind: Service
metadata:
  name: baton-redis
  namespace: "baton"
  labels:
    app.kubernetes.io/name: "baton"
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/component: redis
spec:
  selector:
    app.kubernetes.io/name: "baton"
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: redis
  ports: [{name: redis, port: 6379, targetPort: redis}]
