{{- range $name, $claim := dict "model-cache" .Values.model.cache.claim "kv-store" .Values.kvStore.claim "state" .Values.state.claim }}
{{- if $claim.size }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "baton.metadata" (list $ $name) | nindent 2 }}
  {{- if eq $name "state" }}
  {{- /* It holds users' data, which nothing can rebuild. */}}
  annotations: {helm.sh/resource-policy: keep}
  {{- end }}
spec:
  {{- include "baton.passOn" (list $claim "accessModes" "storageClassName") | nindent 2 }}
  resources: {requests: {storage: {{ toJson $claim.size }}}}
{{- end }}
{{- end }}
