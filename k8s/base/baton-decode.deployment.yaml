apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-decode
  namespace: "baton"
  labels:
    app.kubernetes.io/name: "baton"
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/component: decode
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: "baton"
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: decode
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 3
  progressDeadlineSeconds: 2730
  template:
    metadata:
      labels:
        app.kubernetes.io/component: decode
        app.kubernetes.io/instance: baton
        app.kubernetes.io/name: baton
      annotations:
        checksum/config: 49afe1283b7fa9f6
        checksum/secrets: d5fb1bd559545fc7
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
        - name: decode
          image: "baton:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [decode, --config, /etc/baton/config/baton.yaml]
          ports:
            - {name: grpc, containerPort: 8000}
            - {name: kv, containerPort: 8001}
            - {name: metrics, containerPort: 9400}
          startupProbe: {grpc: {port: 8000, service: readiness}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 900}
          readinessProbe: {grpc: {port: 8000, service: readiness}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 3}
          livenessProbe: {grpc: {port: 8000, service: liveness}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          env:
            - name: HF_HOME
              value: /models
            - name: BATON_HOST
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: BATON_NODE_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: BATON_THREADS
              valueFrom:
                resourceFieldRef:
                  divisor: "1"
                  resource: requests.cpu
          volumeMounts:
            - mountPath: /etc/baton/config
              name: config
              readOnly: true
            - mountPath: /models
              name: model-cache
            - mountPath: /etc/baton/secrets
              name: secrets
              readOnly: true
            - mountPath: /dev/shm
              name: shared-memory
            - mountPath: /tmp
              name: tmp
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              memory: 2Gi
            requests:
              cpu: 1
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
      volumes:
        - configMap:
            name: baton-decode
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
        - emptyDir:
            medium: Memory
            sizeLimit: 1024Mi
          name: shared-memory
        - emptyDir: {}
          name: tmp
