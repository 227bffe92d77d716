{{/* Takes (list IMAGE DEFAULT-TAG). */}}
{{- define "baton.image" -}}
{{- $image := index . 0 }}{{ $tag := $image.tag | default (index . 1) }}
{{- if not (kindIs "string" $tag) }}{{ $tag = int64 $tag }}{{ end -}}
image: "{{ $image.repository }}{{ with $image.digest }}@{{ . }}{{ else }}:{{ $tag }}{{ end }}"
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* Those of the keys that have a value. Takes (list VALUES KEY...). */}}
{{- define "baton.passOn" -}}
{{- $values := first . }}{{ $set := dict }}
{{- range rest . }}{{ if get $values . }}{{ $_ := set $set . (get $values .) }}{{ end }}{{ end }}
{{- with $set }}{{ toYaml . }}{{ end }}
{{- end }}

{{/* A pod's metadata. Takes (list ROOT COMPONENT ANNOTATIONS). */}}
{{- define "baton.podMetadata" -}}
{{- $ := index . 0 }}{{ $component := index . 1 }}{{ $own := get $.Values $component -}}
labels:
  {{- merge (include "baton.selector" (list $ $component) | fromYaml) ($own.podLabels | default dict) ($.Values.commonLabels | default dict) | toYaml | nindent 2 }}
annotations:
  {{- merge (deepCopy ($own.podAnnotations | default dict)) (index . 2) | toYaml | nindent 2 }}
{{- end }}

{{/* The account of the routers and nodes, or with the suffix "leader" that of a group's first pod. Takes (list ROOT SUFFIX). */}}
{{- define "baton.serviceAccount" -}}
{{- $ := first . }}
{{- $.Values.serviceAccount.existingName | default (list (include "baton.fullname" $) (last .) | compact | join "-") }}
{{- end }}

{{/* What every pod's spec has. Takes (list ROOT COMPONENT). */}}
{{- define "baton.podSpec" -}}
{{- $ := index . 0 }}{{ $component := index . 1 }}{{ $own := get $.Values $component }}
{{- $isPlanner := eq $component "planner" -}}
serviceAccountName: {{ $isPlanner | ternary (include "baton.objectName" .) (include "baton.serviceAccount" (list $ "")) }}
automountServiceAccountToken: {{ $isPlanner }}
enableServiceLinks: false
securityContext:
  {{- toYaml ($own.podSecurityContext | default dict) | nindent 2 }}
{{- with $.Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with include "baton.passOn" (list $own "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName") }}
{{ . }}
{{- end }}
{{- with $own.topologySpreadConstraints }}
topologySpreadConstraints:
  {{- $pool := dict "labelSelector" (dict "matchLabels" (include "baton.selector" (list $ $component) | fromYaml)) }}
  {{- range . }}
  - {{ merge (deepCopy .) (hasKey . "labelSelector" | ternary dict $pool) | toJson }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The chart's list, with the user's items after it or in place of those that match. Takes (list YAML ITEMS KEY). */}}
{{- define "baton.withOwn" -}}
{{- $own := index . 1 | default list }}{{ $key := index . 2 }}{{ $taken := list }}{{ $kept := list }}
{{- range $own }}{{ $taken = append $taken (get . $key) }}{{ end }}
{{- range first . | fromYamlArray }}{{ if not (has (get . $key) $taken) }}{{ $kept = append $kept . }}{{ end }}{{ end }}
{{- concat $kept $own | toYaml }}
{{- end }}

{{/* Sets flags in a dict, but for those that are null. Takes (list FLAGS MORE...). */}}
{{- define "baton.setFlags" -}}
{{- $flags := first . }}
{{- range rest . }}
{{- range $name, $value := . }}{{ if not (kindIs "invalid" $value) }}{{ $_ := set $flags $name $value }}{{ end }}{{ end }}
{{- end }}
{{- end }}

{{/* What every container has. Takes (list VALUES ENV MOUNTS), the last two as YAML. */}}
{{- define "baton.container" -}}
{{- $own := first . -}}
env:
  {{- include "baton.withOwn" (list (index . 1) $own.env "name") | nindent 2 }}
volumeMounts:
  {{- include "baton.withOwn" (list (index . 2) $own.volumeMounts "mountPath") | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
{{- with include "baton.passOn" (list $own "envFrom" "resources" "securityContext") }}
{{ . }}
{{- end }}
{{- end }}

{{/* How many a component's limits name. Takes its values. */}}
{{- define "baton.gpus" -}}
{{- $total := 0 }}
{{- range $name, $count := (.resources | default dict).limits }}
{{- if or (regexMatch "/.*(gpu|mig)|gpu.*/" $name) (eq $name ($.gpuResource | default "")) }}{{ $total = add $total $count }}{{ end }}
{{- end }}
{{- $total }}
{{- end }}

{{/* A pool with GPUs has none to spare for an extra pod. Takes its values. */}}
{{- define "baton.strategy" -}}
{{- $hasGpus := ne (include "baton.gpus" .) "0" }}
{{- if .strategy }}{{ toYaml .strategy }}{{ else -}}
type: RollingUpdate
rollingUpdate: {maxSurge: {{ $hasGpus | ternary 0 1 }}, maxUnavailable: {{ $hasGpus | ternary 1 0 }}}
{{- end }}
{{- end }}
