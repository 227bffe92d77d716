{{- range .Values.extraObjects }}
{{- $object := tpl (kindIs "string" . | ternary . (toYaml .)) $ | fromYaml }}
{{- if not (and $object.kind $object.metadata) }}{{ fail (printf "An item of extraObjects is not one object with a kind and metadata. %s" ($object.Error | default "")) }}{{ end }}
{{- with $.Values.commonLabels }}{{ $_ := set $object.metadata "labels" (merge ($object.metadata.labels | default dict) .) }}{{ end }}
---
{{ toYaml $object }}
{{- end }}
