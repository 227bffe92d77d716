apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-router
  namespace: "baton"
  labels:
    app.kubernetes.io/name: "baton"
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/component: router
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: "baton"
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: router
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 3
  progressDeadlineSeconds: 1230
  template:
    metadata:
      labels:
        app.kubernetes.io/component: router
        app.kubernetes.io/instance: baton
        app.kubernetes.io/name: baton
      annotations:
        checksum/config: 2ce8af48a7e5b95e
        checksum/secrets: 5ef6a242109b2a03
        prometheus.io/path: /metrics
        prometheus.io/port: "8000"
        prometheus.io/scrape: "true"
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
      terminationGracePeriodSeconds: 330
      containers:
        - name: router
          image: "baton:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [router, --config, /etc/baton/config/baton.yaml]
          ports: [{name: http, containerPort: 8000}]
          lifecycle: {preStop: {sleep: {seconds: 10}}}
          startupProbe: {httpGet: {path: /livez, port: http}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 150}
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 3}
          livenessProbe: {httpGet: {path: /livez, port: http}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          env:
            - name: HF_HOME
              value: /models
          volumeMounts:
            - mountPath: /etc/baton/config
              name: config
              readOnly: true
            - mountPath: /models
              name: model-cache
            - mountPath: /etc/baton/secrets
              name: secrets
              readOnly: true
            - mountPath: /tmp
              name: tmp
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 100m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
      volumes:
        - configMap:
            name: baton-router
          name: config
        - emptyDir: {}
          name: model-cache
        - name: secrets
          projected:
            sources:
            - secret:
                items:
                - key: cluster-token
                  path: token
                name: baton-secrets
            - secret:
                items:
                - key: redis-password
                  path: redis
                name: baton-secrets
        - emptyDir: {}
          name: tmp
