{{- define "baton.ownPods" -}}
podSelector:
  matchLabels:
    {{- include "baton.releaseLabels" (first .) | nindent 4 }}
  matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: {{ rest . | toJson }}}]
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- /* Every port is open among them, since NIXL picks its own. The planner listens on none. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" (list $ "internal") | nindent 2 }}
spec:
  {{- include "baton.ownPods" (list $ "encode" "prefill" "decode" "redis" "planner") | nindent 2 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - {{ include "baton.ownPods" (list $ "router" "encode" "prefill" "decode") | indent 10 | trim }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" (list $ "router") | nindent 2 }}
spec:
  {{- include "baton.ownPods" (list $ "router") | nindent 2 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      {{- with .Values.networkPolicy.routerFrom }}
      from:
        - {{ include "baton.ownPods" (list $ "planner" "test") | indent 10 | trim }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
