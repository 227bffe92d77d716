{{- range $component := include "baton.servingComponents" . | fromJsonArray }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" (list $ $component) | nindent 2 }}
data:
  baton.yaml: |
    {{- include "baton.config" (list $ $component) | nindent 4 }}
{{- end }}
