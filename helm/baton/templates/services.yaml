apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (list $ "") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "baton.selector" (list $ "router") | nindent 4 }}
  ports: [{name: http, port: {{ .Values.service.port }}, targetPort: http}]
---
{{- /* Each router by itself, ready or not, for the planner and a ServiceMonitor. */}}
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (list $ "routers") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "baton.selector" (list $ "router") | nindent 4 }}
  ports: [{name: http, port: 8000, targetPort: http}]
