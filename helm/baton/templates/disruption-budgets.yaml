{{- define "baton.disruptionBudget" }}
{{- $ := first . }}{{ $component := last . }}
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
{{- include "baton.forEachComponent" (list . "baton.disruptionBudget") }}
