{{- range $component := list "router" "prefill" "decode" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" (list $ $component) | nindent 2 }}
data:
  baton.yaml: |
    {{- include "baton.config" (list $ $component) | nindent 4 }}
{{- end }}
