{{- define "baton.planner" }}
{{- if .Values.planner.enabled }}
{{- $own := .Values.planner }}{{ $both := list $ "planner" }}{{ $name := include "baton.fullname" . }}
{{- $flags := dict "url" (printf "http://%s-routers:8000" $name) "dry-run" $own.dryRun }}
{{- if .Model.isDiscovered }}{{ $_ := set $flags "model-name" .Model.name }}{{ end }}
{{- with .Model.version }}{{ $_ := set $flags "model-version" . }}{{ end }}
{{- range $pool := list "prefill" "decode" }}
{{- $prefix := eq (include "baton.kind" (list $ $pool)) "StatefulSet" | ternary "statefulset/" "" }}
{{- $_ := set $flags (print $pool "-deployment") (print $prefix (include "baton.objectName" (list $ $pool))) }}
{{- $_ = set $flags (print "min-" $pool) (get $own $pool).min }}{{ $_ = set $flags (print "max-" $pool) (get $own $pool).max }}
{{- end }}
{{- include "baton.setFlags" (list $flags (include "baton.sloFlags" . | fromYaml) (pick .Values.flags "log-level" "log-format") $own.flags) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" $both | nindent 2 }}
data:
  baton.yaml: |
    {{- toYaml $flags | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" $both | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "baton.selector" $both | nindent 6 }}
  strategy: {type: Recreate}
  template:
    metadata:
      {{- $annotations := dict "checksum/config" (toYaml $flags | sha256sum | trunc 16) "checksum/secrets" (include "baton.secretsChecksum" (list .Values.apiKeys)) }}
      {{- include "baton.podMetadata" (list $ "planner" $annotations) | nindent 6 }}
    spec:
      {{- include "baton.podSpec" $both | nindent 6 }}
      containers:
        - name: planner
          {{- include "baton.image" (list .Values.image .Chart.AppVersion) | nindent 10 }}
          args: [planner, --config, /etc/baton/config/baton.yaml]
          {{- $env := include "baton.optionalVariable" (list $ .Values.apiKeys "BATON_API_KEY") }}
          {{- include "baton.container" (list $own $env "[{name: config, mountPath: /etc/baton/config, readOnly: true}]") | nindent 10 }}
      volumes:
        {{- include "baton.withOwn" (list (printf "[{name: config, configMap: {name: %s}}]" (include "baton.objectName" $both)) $own.volumes "name") | nindent 8 }}
{{- end }}
{{- end }}
{{- include "baton.forEachModel" (list . "baton.planner") }}
