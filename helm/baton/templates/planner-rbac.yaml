{{- define "baton.plannerRbac" }}
{{- if .Values.planner.enabled }}
{{- $both := list $ "planner" }}{{ $name := include "baton.objectName" $both }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "baton.metadata" $both | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "baton.metadata" $both | nindent 2 }}
rules:
  - apiGroups: [apps]
    {{- $kinds := list (include "baton.kind" (list $ "prefill")) (include "baton.kind" (list $ "decode")) | uniq }}
    resources: [{{ range $index, $kind := $kinds }}{{ if $index }}, {{ end }}{{ lower $kind }}s/scale{{ end }}]
    resourceNames: [{{ include "baton.objectName" (list $ "prefill") }}, {{ include "baton.objectName" (list $ "decode") }}]
    verbs: [get{{ if not .Values.planner.dryRun }}, patch{{ end }}]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "baton.metadata" $both | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}]
{{- end }}
{{- end }}
{{- include "baton.forEachModel" (list . "baton.plannerRbac") }}
