{{/* Takes (list ROOT COMPONENT... MORE-COMPONENTS). */}}
{{- define "baton.ownPods" -}}
podSelector:
  matchLabels:
    {{- include "baton.releaseLabels" (first .) | nindent 4 }}
  matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: {{ concat (rest (initial .)) (last .) | toJson }}}]
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $pools := list }}{{ $planners := list }}
{{- range include "baton.models" . | fromJsonArray }}
{{- $root := dict "Model" . }}
{{- range list "encode" "prefill" "decode" }}{{ $pools = append $pools (include "baton.component" (list $root .)) }}{{ end }}
{{- $planners = append $planners (include "baton.component" (list $root "planner")) }}
{{- end }}
{{- /* Every port is open among them, since NIXL picks its own. The planner listens on none. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" (list $ "internal") | nindent 2 }}
spec:
  {{- include "baton.ownPods" (list $ "redis" (concat $pools $planners)) | nindent 2 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - {{ include "baton.ownPods" (list $ "router" $pools) | indent 10 | trim }}
    {{- with .Values.networkPolicy.nodeMetricsFrom }}
    {{- /* Each data-parallel rank has a port. */}}
    - ports: [{port: 9400, endPort: 9655}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" (list $ "router") | nindent 2 }}
spec:
  {{- include "baton.ownPods" (list $ "router" list) | nindent 2 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      {{- with .Values.networkPolicy.routerFrom }}
      from:
        - {{ include "baton.ownPods" (list $ "test" $planners) | indent 10 | trim }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
