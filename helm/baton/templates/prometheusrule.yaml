{{- with .Values.monitoring.prometheusRule }}
{{- if .enabled }}
{{- $cluster := printf "baton_cluster=%q" (include "baton.clusterName" $) }}
{{- $rules := $.Files.Get "rules/alerts.yaml" | replace "baton_cluster!=\"\"" $cluster | fromYaml }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "baton.metadata" (list $ "") | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- toYaml $rules | nindent 2 }}
{{- end }}
{{- end }}
