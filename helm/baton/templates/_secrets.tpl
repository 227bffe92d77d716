{{/* The name of the Secret that holds one secret. Takes (list ROOT VALUES). */}}
{{- define "baton.secretName" -}}
{{- (index . 1).existingSecret | default (include "baton.fullname" (first .)) }}
{{- end }}

{{/* Takes (list ROOT VALUES VARIABLE). */}}
{{- define "baton.secretVariable" -}}
- name: {{ index . 2 }}
  valueFrom:
    secretKeyRef: {name: {{ include "baton.secretName" . | quote }}, key: {{ (index . 1).key | quote }}}
{{- end }}

{{/* Takes a secret's values. */}}
{{- define "baton.isSet" -}}
{{- if or .value .existingSecret }}yes{{ end }}
{{- end }}

{{/* Like baton.secretVariable, but only if the user has set it. */}}
{{- define "baton.optionalVariable" -}}
{{- if include "baton.isSet" (index . 1) }}{{ include "baton.secretVariable" . }}{{ end }}
{{- end }}

{{/* Takes (list ROOT VALUES FILE). */}}
{{- define "baton.secretFile" -}}
secret: {name: {{ include "baton.secretName" . | quote }}, items: [{key: {{ (index . 1).key | quote }}, path: {{ index . 2 }}}]}
{{- end }}

{{- define "baton.hasRedisPassword" -}}
{{- with .Values.redis }}{{ if or (not .externalUrl) .password.value .password.existingSecret }}yes{{ end }}{{ end }}
{{- end }}

{{/* Restarts pods when a secret that they read at start is changed in the values. Takes a list of secrets. */}}
{{- define "baton.secretsChecksum" -}}
{{- toJson . | sha256sum | trunc 16 }}
{{- end }}
