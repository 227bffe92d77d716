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
      {{- with .timeouts }}
      timeouts: {{ toJson . }}
      {{- end }}
{{- end }}
{{- end }}
