apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-redis
  namespace: "baton"
  labels:
    app.kubernetes.io/name: "baton"
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/component: redis
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: "baton"
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: redis
  strategy: {type: Recreate}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: redis
        app.kubernetes.io/instance: baton
        app.kubernetes.io/name: baton
      annotations:
        checksum/secrets: 8322cf5e6beb4eb2
    spec:
      serviceAccountName: baton
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: redis
          image: "redis:7.2-alpine"
          imagePullPolicy: IfNotPresent
          command: [sh, -c, 'exec redis-server --requirepass "$(printf %s "$REDIS_PASSWORD")" "$@"', redis]
          args: [--maxmemory, "64mb", --maxmemory-policy, noeviction, --save, ""]
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe: {tcpSocket: {port: redis}, periodSeconds: 2}
          livenessProbe: {tcpSocket: {port: redis}, periodSeconds: 10, timeoutSeconds: 5}
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef:
                  key: redis-password
                  name: baton-secrets
          volumeMounts:
            null
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              memory: 128Mi
            requests:
              cpu: 20m
              memory: 32Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
