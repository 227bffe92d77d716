{{/* The routers' and nodes' settings. Each of these takes (list ROOT COMPONENT). */}}

{{- define "baton.config" -}}
{{- $ := index . 0 }}{{ $component := index . 1 }}{{ $model := $.Values.model }}
{{- $flags := dict "cluster-name" (include "baton.clusterName" $) "port" 8000 "model" $model.name }}
{{- $_ := set $flags "cluster-token-file" "/etc/baton/secrets/token" }}
{{- if include "baton.hasRedisPassword" $ }}{{ $_ = set $flags "directory-password-file" "/etc/baton/secrets/redis" }}{{ end }}
{{- $_ = set $flags "directory" ($.Values.redis.externalUrl | default (printf "redis://%s-redis:6379" (include "baton.fullname" $))) }}
{{- with $model.revision }}{{ $_ = set $flags "revision" . }}{{ end }}
{{- if $model.folder.volume }}{{ $_ = set $flags "model" (clean (print "/model/" $model.folder.path)) }}{{ end }}
{{- /* Routers get the adapters too, so that changing one replaces the routers as a change of model does. */}}
{{- range $name, $source := $.Values.lora.modules }}
{{- $path := $.Values.lora.volume | empty | ternary $source (clean (print "/adapters/" $source)) }}
{{- $_ = set $flags "lora-modules" (append (dig "lora-modules" list $flags) (printf "%s=%s" $name $path)) }}
{{- end }}
{{- if eq $component "router" }}
{{- $_ = merge $flags (include "baton.sloFlags" $ | fromYaml) (dict "served-model-name" (list $model.name)) }}
{{- /* A pod that takes the place of the last decode node may have to fetch the model first. */}}
{{- $_ = set $flags "failover-timeout" 300 }}
{{- else }}
{{- $_ = set $flags "kv-port" 8001 }}
{{- with $.Values.lora.maxLoras }}{{ $_ = set $flags "max-loras" . }}{{ end }}
{{- if include "baton.volumeSource" (list $ $.Values.kvStore "kv-store") }}
{{- $_ = merge $flags (dict "store" "file:///kv" "store-size" (include "baton.storeSize" $)) }}
{{- end }}
{{- end }}
{{- include "baton.setFlags" (list $flags $.Values.flags (get $.Values $component).flags) }}
{{- toYaml $flags }}
{{- end }}

{{/* A vision tower runs in one process, whatever the language model's parallel sizes. */}}
{{- define "baton.workers" -}}
{{- $flags := eq (last .) "encode" | ternary dict (include "baton.config" . | fromYaml) }}
{{- mul (dig "tensor-parallel-size" 1 $flags) (dig "pipeline-parallel-size" 1 $flags) }}
{{- end }}

{{/* The component's values as JSON, with the GPUs that its flags imply among its limits. */}}
{{- define "baton.withGpus" -}}
{{- $component := index . 1 }}{{ $own := get (first .).Values $component | deepCopy }}
{{- $isCuda := eq (include "baton.config" . | fromYaml | dig "device" "") "cuda" }}
{{- if and $isCuda (ne $component "router") (eq (include "baton.gpus" $own) "0") }}
{{- $resources := $own.resources | default dict }}
{{- $limits := set ($resources.limits | default dict) $own.gpuResource (include "baton.workers" . | int) }}
{{- $_ := set $own "resources" (set $resources "limits" $limits) }}
{{- end }}
{{- toJson $own }}
{{- end }}

{{- define "baton.env" -}}
{{- $ := index . 0 }}{{ $component := index . 1 }}{{ $own := get $.Values $component }}
{{- $flags := include "baton.config" . | fromYaml }}
- {name: HF_HOME, value: /models}
{{ include "baton.optionalVariable" (list $ $.Values.model.token "HF_TOKEN") }}
{{- if eq $component "router" }}
{{ include "baton.optionalVariable" (list $ $.Values.apiKeys "BATON_API_KEY") }}
{{- else }}
- {name: BATON_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
- {name: BATON_NODE_ID, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
{{- /* A pod that holds a GPU must fail rather than fall back on the CPU. */}}
{{- if and (ne (include "baton.gpus" $own) "0") (eq (dig "device" "auto" $flags) "auto") }}
- {name: BATON_DEVICE, value: cuda}
{{- end }}
{{- /* With no limit, a node would start a thread for every core of the machine. */}}
{{- if and (not $flags.threads) (not (dig "resources" "limits" "cpu" "" $own)) (dig "resources" "requests" "cpu" "" $own) }}
- {name: BATON_THREADS, valueFrom: {resourceFieldRef: {resource: requests.cpu, divisor: "1"}}}
{{- end }}
{{- end }}
{{- end }}

{{/* By name: where each is mounted, and its source. */}}
{{- define "baton.volumes" -}}
{{- $ := index . 0 }}{{ $component := index . 1 }}{{ $model := $.Values.model -}}
tmp:
  mount: {mountPath: /tmp}
  source: {emptyDir: {}}
config:
  mount: {mountPath: /etc/baton/config, readOnly: true}
  source: {configMap: {name: {{ include "baton.fullname" $ }}-{{ $component }}}}
{{- /* As files, they can change with no restart. */}}
secrets:
  mount: {mountPath: /etc/baton/secrets, readOnly: true}
  source:
    projected:
      sources:
        - {{ include "baton.secretFile" (list $ $.Values.clusterToken "token") }}
        {{- if include "baton.hasRedisPassword" $ }}
        - {{ include "baton.secretFile" (list $ $.Values.redis.password "redis") }}
        {{- end }}
{{- if $model.folder.volume }}
model:
  mount: {mountPath: /model, readOnly: true}
  source: {{ toJson $model.folder.volume }}
{{- end }}
{{- /* Adapters from the hub and a model's own code need it too. */}}
model-cache:
  mount: {mountPath: /models}
  source: {{ include "baton.volumeSource" (list $ $model.cache "model-cache") | default "{emptyDir: {}}" }}
{{- with $.Values.lora.volume }}
adapters:
  mount: {mountPath: /adapters, readOnly: true}
  source: {{ toJson . }}
{{- end }}
{{- if ne $component "router" }}
shared-memory:
  mount: {mountPath: /dev/shm}
  source: {emptyDir: {medium: Memory, sizeLimit: {{ (get $.Values $component).sharedMemory | default (printf "%dMi" (max 1024 (mul 128 (include "baton.workers" .)))) | toJson }}}}
{{- with include "baton.volumeSource" (list $ $.Values.kvStore "kv-store") }}
kv-store:
  mount: {mountPath: /kv}
  source: {{ . }}
{{- end }}
{{- end }}
{{- end }}

{{/* A router is asked over HTTP, and a node over gRPC. */}}
{{- define "baton.probes" -}}
{{- $component := index . 1 }}{{ $own := get (first .).Values $component }}
{{- $live := "grpc: {port: 8000, service: liveness}" }}{{ $ready := "grpc: {port: 8000, service: readiness}" }}
{{- $started := $ready }}
{{- if eq $component "router" }}
{{- $live = "httpGet: {path: /livez, port: http}" }}{{ $ready = "httpGet: {path: /readyz, port: http}" }}{{ $started = $live }}
{{- end -}}
startupProbe: { {{- $started }}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: {{ div (add1 $own.startupSeconds) 2 }}}
readinessProbe: { {{- $ready }}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 3}
livenessProbe: { {{- $live }}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
{{- end }}

{{/* Takes ROOT alone. */}}
{{- define "baton.sloFlags" -}}
{{- with .Values.slo.ttftMs }}
slo-ttft-ms: {{ toJson . }}
{{- end }}
{{- with .Values.slo.ttftMsPer1kTokens }}
slo-ttft-ms-per-1k-tokens: {{ toJson . }}
{{- end }}
{{- with .Values.slo.tpotMs }}
slo-tpot-ms: {{ toJson . }}
{{- end }}
{{- end }}

{{/* As JSON, or nothing if none is set. Takes (list ROOT VALUES CLAIM-SUFFIX). */}}
{{- define "baton.volumeSource" -}}
{{- $values := index . 1 }}
{{- if $values.volume }}{{ toJson $values.volume }}
{{- else if $values.claim.size }}
{{- dict "persistentVolumeClaim" (dict "claimName" (printf "%s-%s" (include "baton.fullname" (first .)) (index . 2))) | toJson }}
{{- end }}
{{- end }}

{{/* Takes ROOT alone. A pod is evicted when an emptyDir passes its limit, which a node cannot see, so the store stays below it. */}}
{{- define "baton.storeSize" -}}
{{- $size := .Values.kvStore.size }}
{{- with dig "emptyDir" "sizeLimit" "" (.Values.kvStore.volume | default dict) }}
{{- $room := include "baton.bytes" (list . 1000) | mulf 0.9 | int64 }}
{{- if lt $room (include "baton.bytes" (list $size 1024) | int64) }}{{ $size = toString $room }}{{ end }}
{{- end }}
{{- $size }}
{{- end }}

{{/* The bytes in a size such as 5Gi or 500 MB. Takes (list SIZE BASE), where BASE is that of units with no "i". */}}
{{- define "baton.bytes" -}}
{{- $size := first . | toJson | trimAll "\"" | lower }}
{{- $base := contains "i" $size | ternary 1024 (last .) }}
{{- $bytes := regexFind "^[0-9.]+(e[0-9]+)?" $size | float64 }}
{{- range until (get (dict "k" 1 "m" 2 "g" 3 "t" 4 "p" 5) (regexFind "[kmgtp]" $size) | int) }}
{{- $bytes = mulf $bytes $base }}
{{- end }}
{{- int64 $bytes }}
{{- end }}
