{{- with .Values.monitoring.dashboards }}
{{- if .enabled }}
{{- $cluster := include "baton.clusterName" $ }}
{{- range $path, $_ := $.Files.Glob "dashboards/*.json" }}
{{- $name := base $path | trimSuffix ".json" }}{{ $board := $.Files.Get $path | fromJson }}
{{- /* Grafana drops a dashboard whose file name, title or uid another release has taken. */}}
{{- $_ := set $board "uid" (printf "%s-%s" $board.uid (sha256sum $cluster | trunc 12)) }}
{{- $_ = set $board "title" (printf "%s (%s)" $board.title $cluster) }}
{{- range $board.templating.list }}
{{- if eq .name "cluster" }}{{ $_ = set . "current" (dict "text" $cluster "value" $cluster) }}{{ end }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" (list $ (print "dashboard-" $name)) | nindent 2 }}
    {{- with $.Values.monitoring.dashboards.labels }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- with $.Values.monitoring.dashboards.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  {{ $cluster }}.{{ $name }}.json: |
    {{ toRawJson $board }}
{{- end }}
{{- end }}
{{- end }}
