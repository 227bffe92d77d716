{{- range $name, $claim := dict "model-cache" .Values.model.cache.claim "kv-store" .Values.kvStore.claim }}
{{- if $claim.size }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "baton.metadata" (list $ $name) | nindent 2 }}
spec:
  {{- include "baton.passOn" (list $claim "accessModes" "storageClassName") | nindent 2 }}
  resources: {requests: {storage: {{ toJson $claim.size }}}}
{{- end }}
{{- end }}
