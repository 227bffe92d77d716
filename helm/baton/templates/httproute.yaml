{{- with .Values.httpRoute }}
{{- if .enabled }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "baton.metadata" (list $ "") | nindent 2 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- include "baton.passOn" (list . "parentRefs" "hostnames") | nindent 2 }}
  rules:
    - matches:
        {{- range $path, $isPrefix := include "baton.apiPaths" $ | fromYaml }}
        - path: {type: {{ $isPrefix | ternary "PathPrefix" "Exact" }}, value: {{ $path }}}
        {{- end }}
      backendRefs: [{name: {{ include "baton.fullname" $ }}, port: {{ $.Values.service.port }}}]
      {{- /* Some gateways cut a response off after 15 s by default. */}}
      timeouts: {request: 0s}
{{- end }}
{{- end }}
