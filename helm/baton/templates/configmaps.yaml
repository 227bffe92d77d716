{{- define "baton.configMap" }}
{{- $ := first . }}{{ $component := last . }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" (list $ $component) | nindent 2 }}
data:
  baton.yaml: |
    {{- include "baton.config" (list $ $component) | nindent 4 }}
  {{- if and (eq $component "router") $.Values.models }}
  models.yaml: |
    {{- include "baton.modelsFile" $ | nindent 4 }}
  {{- end }}
{{- end }}
{{- include "baton.forEachComponent" (list . "baton.configMap") }}
