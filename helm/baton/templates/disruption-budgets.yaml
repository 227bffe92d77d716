{{- range $component := include "baton.servingComponents" . | fromJsonArray }}
{{- with (get $.Values $component).disruptionBudget }}
{{- if .enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "baton.metadata" (list $ $component) | nindent 2 }}
spec:
  maxUnavailable: {{ .maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "baton.selector" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
