{{- $data := dict }}{{ $made := list .Values.clusterToken }}
{{- if not .Values.redis.externalUrl }}{{ $made = append $made .Values.redis.password }}{{ end }}
{{- range $made }}
{{- if not (or .value .existingSecret) }}
{{- $earlier := lookup "v1" "Secret" $.Release.Namespace (include "baton.fullname" $) }}
{{- $_ := set $data .key (dig "data" .key "" $earlier | default (randAlphaNum 40 | b64enc)) }}
{{- end }}
{{- end }}
{{- range list .Values.clusterToken .Values.redis.password .Values.apiKeys .Values.apiKeysFile .Values.state.password .Values.model.token }}
{{- if .value }}{{ $_ := set $data .key (b64enc .value) }}{{ end }}
{{- end }}
{{- with $data }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "baton.metadata" (list $ "") | nindent 2 }}
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
