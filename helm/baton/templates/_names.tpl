{{- define "baton.name" -}}
{{- .Values.nameOverride | default .Chart.Name | lower | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* Cuts a text to a length, with a digest that keeps long ones apart. Takes (list TEXT LENGTH). */}}
{{- define "baton.shorten" -}}
{{- $text := index . 0 }}{{ $length := index . 1 }}
{{- if gt (len $text) $length }}
{{- printf "%s-%s" (trunc (sub $length 7 | int) $text | trimAll "-.") (sha256sum $text | trunc 6) }}
{{- else }}{{ $text }}{{ end }}
{{- end }}

{{/* It leaves room for the longest suffix, and is fit for a Service. */}}
{{- define "baton.fullname" -}}
{{- $name := include "baton.name" . }}
{{- $full := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- $full = .Values.fullnameOverride | default $full | replace "." "-" }}
{{- include "baton.shorten" (list (regexMatch "^[0-9]" $full | ternary (print "b" $full) $full) 46) }}
{{- end }}

{{/* It scopes Redis's keys, the store and the metrics, which several namespaces may share. */}}
{{- define "baton.clusterName" -}}
{{- $own := include "baton.shorten" (list (printf "%s.%s" .Release.Namespace (include "baton.fullname" .)) 63) }}
{{- get .Values.flags "cluster-name" | default $own }}
{{- end }}

{{- define "baton.releaseLabels" -}}
app.kubernetes.io/name: {{ include "baton.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "baton.labels" -}}
{{ include "baton.releaseLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- with .Values.commonLabels }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* This and the next three take (list ROOT COMPONENT). The component of an entry in `models` begins with its id. */}}
{{- define "baton.component" -}}
{{- with ((first .).Model | default dict).id }}{{ . }}-{{ end }}{{ last . }}
{{- end }}

{{- define "baton.objectName" -}}
{{- include "baton.fullname" (first .) }}{{ with include "baton.component" . }}-{{ . }}{{ end }}
{{- end }}

{{- define "baton.selector" -}}
{{ include "baton.releaseLabels" (index . 0) }}
app.kubernetes.io/component: {{ include "baton.component" . }}
{{- end }}

{{/* It ends in the labels, so that more can follow. */}}
{{- define "baton.metadata" -}}
{{- $ := index . 0 }}{{ $component := include "baton.component" . -}}
name: {{ include "baton.objectName" . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "baton.labels" $ | nindent 2 }}
  {{- with $component }}
  app.kubernetes.io/component: {{ . }}
  {{- end }}
{{- end }}

{{/* All that an Ingress or a route exposes, each with whether it is a prefix. */}}
{{- define "baton.apiPaths" -}}
/v1: true
{{- range list "/v2/rerank" "/rerank" "/score" "/classify" "/tokenize" "/detokenize" "/health" }}
{{ . }}: false
{{- end }}
{{- end }}
