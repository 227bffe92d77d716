{{- if not .Values.redis.externalUrl }}
{{- $own := .Values.redis }}{{ $both := list $ "redis" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" $both | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "baton.selector" $both | nindent 6 }}
  {{- /* Two at once would each know only some of the nodes. */}}
  strategy: {type: Recreate}
  template:
    metadata:
      {{- include "baton.podMetadata" (list $ "redis" (dict "checksum/secrets" (include "baton.secretsChecksum" (list $own.password)))) | nindent 6 }}
    spec:
      {{- include "baton.podSpec" $both | nindent 6 }}
      containers:
        - name: redis
          {{- include "baton.image" (list $own.image "latest") | nindent 10 }}
          {{- /* The shell drops a last newline from the password, as Baton does. */}}
          command: [sh, -c, 'exec redis-server --requirepass "$(printf %s "$REDIS_PASSWORD")" "$@"', redis]
          args: [--maxmemory, {{ quote $own.maxMemory }}, --maxmemory-policy, noeviction, --save, ""]
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe: {tcpSocket: {port: redis}, periodSeconds: 2}
          livenessProbe: {tcpSocket: {port: redis}, periodSeconds: 10, timeoutSeconds: 5}
          {{- include "baton.container" (list $own (include "baton.secretVariable" (list $ $own.password "REDIS_PASSWORD")) "[]") | nindent 10 }}
      {{- with $own.volumes }}
      volumes:
        {{- toYaml . | nindent 8 }}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" $both | nindent 2 }}
spec:
  selector:
    {{- include "baton.selector" $both | nindent 4 }}
  ports: [{name: redis, port: 6379, targetPort: redis}]
{{- end }}
