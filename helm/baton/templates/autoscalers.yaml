{{- /* The sequences that a pool holds, or those that the routers do. Takes (list ROOT COMPONENT). */}}
{{- define "baton.sequencesQuery" -}}
{{- $ := first . }}{{ $component := last . }}{{ $labels := printf "baton_cluster=%q" (include "baton.clusterName" $) }}
{{- if eq $component "router" -}}
sum(vllm:num_requests_running{ {{- $labels }}} + vllm:num_requests_waiting{ {{- $labels }}})
{{- else }}
{{- /* A node's id is its pod's name. With role: auto, its role may not be that of its Deployment. */}}
{{- $labels = printf "%s, baton_node=~\"%s.*\"" $labels (print (include "baton.objectName" .) "-" | trunc 58) -}}
sum(max by (baton_node) (baton_node_running{ {{- $labels }}} + baton_node_waiting{ {{- $labels }}}))
{{- end }}
{{- end }}

{{- define "baton.autoscaler" }}
{{- $ := first . }}{{ $component := last . }}
{{- with (get $.Values $component).autoscaling }}
{{- if and .enabled .keda.enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "baton.metadata" (list $ $component) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: {{ include "baton.kind" (list $ $component) }}, name: {{ include "baton.objectName" (list $ $component) }}}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      {{- /* KEDA's own name for it has a prefix, and could be too long. */}}
      name: {{ include "baton.objectName" (list $ $component) }}
      {{- with .behavior }}
      behavior:
        {{- toYaml . | nindent 8 }}
      {{- end }}
  triggers:
    {{- with .keda.triggers }}
    {{- toYaml . | nindent 4 }}
    {{- else }}
    - type: prometheus
      metadata:
        serverAddress: {{ quote .keda.prometheusUrl }}
        query: {{ include "baton.sequencesQuery" (list $ $component) | quote }}
        threshold: {{ .keda.sequencesPerReplica | int | quote }}
    {{- end }}
{{- else if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "baton.metadata" (list $ $component) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: {{ include "baton.kind" (list $ $component) }}, name: {{ include "baton.objectName" (list $ $component) }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    {{- with .metrics }}
    {{- toYaml . | nindent 4 }}
    {{- else }}
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: {{ .targetCPUUtilizationPercentage }}}}
    {{- end }}
  {{- with .behavior }}
  behavior:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- include "baton.forEachComponent" (list . "baton.autoscaler") }}
