{{/*
Each version of each model has pools of its own. Their templates get a ROOT whose Values are the chart's, with that
version's values laid over them, and whose Model says which it is. So they read the same for one model as for several.
*/}}

{{- define "baton.defaultModel" -}}HuggingFaceTB/SmolLM2-135M-Instruct{{- end }}

{{/* The name of the top-level model, or nothing if there is only the `models` map. */}}
{{- define "baton.modelName" -}}
{{- with .Values.model }}
{{- .name | default (or (not $.Values.models) .folder.volume | empty | ternary "" (include "baton.defaultModel" $)) }}
{{- end }}
{{- end }}

{{/* Every version of every model, as JSON. The id goes into the names of its objects. */}}
{{- define "baton.models" -}}
{{- $models := list }}{{ $defaults := omit .Values "models" }}{{ $isDiscovered := not (empty .Values.models) }}
{{- with include "baton.modelName" . }}
{{- $values := deepCopy $defaults }}{{ $_ := set $values.model "name" . }}
{{- $models = append $models (dict "name" . "version" "" "id" "" "isDiscovered" $isDiscovered "values" $values) }}
{{- end }}
{{- range $name, $entry := .Values.models }}
{{- $entry = $entry | default dict }}
{{- range $version, $own := $entry.versions | default (dict "" dict) }}
{{- $own = mergeOverwrite (deepCopy $entry) (deepCopy $own) }}{{ $values := deepCopy $defaults }}
{{- $_ := set $values "lora" (dict "modules" dict "volume" dict) }}
{{- $_ = set $values.model "name" ($own.source | default $name) }}
{{- $_ = set $values.model "revision" ($own.revision | default "") }}
{{- $_ = set $values.model "folder" (merge ($own.folder | default dict) (dict "path" "")) }}
{{- $values = mergeOverwrite $values (pick $own "lora" "slo" "flags" "encode" "prefill" "decode" "planner") }}
{{- $title := $version | empty | ternary $name (printf "%s@%s" $name $version) }}
{{- $id := include "baton.shorten" (list (regexReplaceAll "[^a-z0-9]+" (lower $title) "-" | trimAll "-") 40) | default (sha256sum $title | trunc 6) }}
{{- $model := dict "name" $name "version" $version "id" $id "title" $title "isDiscovered" true "values" $values }}
{{- $models = append $models (merge $model (pick $own "share" "placement")) }}
{{- end }}
{{- end }}
{{- toJson $models }}
{{- end }}

{{/* Includes a template once for each version of each model. Takes (list ROOT TEMPLATE). */}}
{{- define "baton.forEachModel" -}}
{{- $ := first . }}{{ $template := last . }}
{{- range include "baton.models" $ | fromJsonArray }}
{{- include $template (dict "Values" .values "Model" . "Release" $.Release "Chart" $.Chart) }}
{{- end }}
{{- end }}

{{/* Includes a template with (list ROOT COMPONENT) for the router and for each pool. Takes (list ROOT TEMPLATE). */}}
{{- define "baton.forEachComponent" -}}
{{- $ := first . }}{{ $template := last . }}
{{- include $template (list $ "router") }}
{{- range include "baton.models" $ | fromJsonArray }}
{{- $root := dict "Values" .values "Model" . "Release" $.Release "Chart" $.Chart }}
{{- range include "baton.pools" $root | fromJsonArray }}{{ include $template (list $root .) }}{{ end }}
{{- end }}
{{- end }}

{{/* One model's pools, as JSON. */}}
{{- define "baton.pools" -}}
{{- concat (list "prefill" "decode") (.Values.encode.enabled | ternary (list "encode") list) | toJson }}
{{- end }}

{{/* The router's --models-file. A change to it restarts no pod. */}}
{{- define "baton.modelsFile" -}}
{{- $file := dict }}
{{- range include "baton.models" . | fromJsonArray }}
{{- $entry := get $file .name | default (include "baton.sloFlags" (dict "Values" .values) | fromYaml) }}
{{- with .placement }}{{ $_ := set $entry "placement" . }}{{ end }}
{{- if .version }}{{ $_ := set $entry "traffic" (set (dig "traffic" dict $entry) .version (dig "share" 0 .)) }}{{ end }}
{{- $_ := set $file .name $entry }}
{{- end }}
{{- toYaml $file }}
{{- end }}
