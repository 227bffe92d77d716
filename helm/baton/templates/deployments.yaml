{{- range $component := include "baton.servingComponents" . | fromJsonArray }}
{{- $both := list $ $component }}{{ $own := include "baton.withGpus" $both | fromJson }}{{ $isRouter := eq $component "router" }}
{{- $annotations := dict "checksum/config" (include "baton.config" $both | sha256sum | trunc 16) }}
{{- $_ := set $annotations "checksum/secrets" (include "baton.secretsChecksum" (list $.Values.model.token (and $isRouter $.Values.apiKeys))) }}
{{- if and $isRouter $.Values.monitoring.scrapeAnnotations (not $.Values.monitoring.serviceMonitor.enabled) }}
{{- $_ = merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "8000" "prometheus.io/path" "/metrics") }}
{{- end }}
{{- $mounts := list }}{{ $volumes := list }}
{{- range $name, $volume := include "baton.volumes" $both | fromYaml }}
{{- $mounts = append $mounts (set $volume.mount "name" $name) }}{{ $volumes = append $volumes (set $volume.source "name" $name) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" $both | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" $own.replicas) }}
  replicas: {{ $own.replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "baton.selector" $both | nindent 6 }}
  strategy:
    {{- include "baton.strategy" $own | nindent 4 }}
  {{- /* Routers need a moment to find a new node, and proxies a new router. */}}
  minReadySeconds: 3
  progressDeadlineSeconds: {{ add $own.startupSeconds $own.terminationGracePeriodSeconds 600 }}
  template:
    metadata:
      {{- include "baton.podMetadata" (list $ $component $annotations) | nindent 6 }}
    spec:
      {{- include "baton.podSpec" $both | nindent 6 }}
      terminationGracePeriodSeconds: {{ int $own.terminationGracePeriodSeconds }}
      containers:
        - name: {{ $component }}
          {{- include "baton.image" (list $.Values.image $.Chart.AppVersion) | nindent 10 }}
          args: [{{ $component }}, --config, /etc/baton/config/baton.yaml]
          {{- if $isRouter }}
          ports: [{name: http, containerPort: 8000}]
          {{- /* Proxies go on sending it requests until they hear that it is leaving. */}}
          lifecycle: {preStop: {sleep: {seconds: {{ min 10 (div $own.terminationGracePeriodSeconds 2) }}}}}
          {{- else }}
          ports: [{name: grpc, containerPort: 8000}, {name: kv, containerPort: 8001}]
          {{- $strategy := include "baton.strategy" $own | fromYaml }}
          {{- $surge := ($strategy.rollingUpdate | default dict).maxSurge | toString }}
          {{- if and (eq $component "decode") (or (eq (toString $strategy.type) "Recreate") (has $surge (list "0" "0%"))) }}
          {{- /* In a change of model it stays for the old routers, but only if it has heard from a new one by then. */}}
          lifecycle: {preStop: {sleep: {seconds: {{ min 30 (div $own.terminationGracePeriodSeconds 2) }}}}}
          {{- end }}
          {{- end }}
          {{- include "baton.probes" $both | nindent 10 }}
          {{- include "baton.container" (list $own (include "baton.env" $both) (toYaml $mounts)) | nindent 10 }}
      volumes:
        {{- include "baton.withOwn" (list (toYaml $volumes) $own.volumes "name") | nindent 8 }}
{{- end }}
