{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "baton.metadata" (list $ "") | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "baton.selector" (list $ "routers") | nindent 6 }}
  endpoints: [{port: http, path: /metrics, interval: {{ .interval }}, honorLabels: true}]
{{- end }}
{{- end }}
