{{- define "baton.deployment" }}
{{- $ := first . }}{{ $component := last . }}
{{- $both := list $ $component }}{{ $own := include "baton.withResources" $both | fromJson }}
{{- if eq (include "baton.kind" $both) "Deployment" }}
{{- $strategy := include "baton.strategy" $own | fromYaml }}
{{- $surge := ($strategy.rollingUpdate | default dict).maxSurge | toString }}
{{- $stopsFirst := or (eq (toString $strategy.type) "Recreate") (has $surge (list "0" "0%")) }}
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
    {{- include "baton.podTemplate" (list $ $component $stopsFirst) | nindent 4 }}
{{- end }}
{{- end }}
{{- include "baton.forEachComponent" (list . "baton.deployment") }}
