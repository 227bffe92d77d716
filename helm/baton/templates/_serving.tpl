{{/* The routers' and nodes' settings. Each of these takes (list ROOT COMPONENT). */}}

{{- define "baton.config" -}}
{{- $ := index . 0 }}{{ $component := index . 1 }}{{ $model := $.Values.model }}
{{- $flags := dict "cluster-name" (include "baton.clusterName" $) "port" 8000 }}
{{- $name := ($.Model | default dict).name | default (include "baton.modelName" $) }}
{{- $_ := merge $flags (dict "model" ($model.name | default $name) "served-model-name" (list $name)) }}
{{- with ($.Model | default dict).version }}{{ $_ = set $flags "model-version" . }}{{ end }}
{{- $_ = set $flags "cluster-token-file" "/etc/baton/secrets/token" }}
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
{{- $_ = merge $flags ($.Values.models | empty | ternary (include "baton.sloFlags" $ | fromYaml) dict) }}
{{- if include "baton.isSet" $.Values.apiKeysFile }}{{ $_ = set $flags "api-keys-file" "/etc/baton/secrets/api-keys" }}{{ end }}
{{- with $.Values.state.redisUrl }}{{ $_ = set $flags "state-store" . }}{{ end }}
{{- if include "baton.isSet" $.Values.state.password }}{{ $_ = set $flags "state-store-password-file" "/etc/baton/secrets/state" }}{{ end }}
{{- if include "baton.volumeSource" (list $ $.Values.state "state") }}{{ $_ = set $flags "state-store" "file:///state" }}{{ end }}
{{- /* A pod that takes the place of the last decode node may have to fetch the model first. */}}
{{- $_ = set $flags "failover-timeout" 300 }}
{{- else }}
{{- with $.Values.lora.maxLoras }}{{ $_ = set $flags "max-loras" . }}{{ end }}
{{- if include "baton.volumeSource" (list $ $.Values.kvStore "kv-store") }}
{{- $_ = merge $flags (dict "store" "file:///kv" "store-size" (include "baton.storeSize" $)) }}
{{- end }}
{{- end }}
{{- include "baton.setFlags" (list $flags $.Values.flags (get $.Values $component).flags) }}
{{- if and (eq $component "router") $.Values.models }}
{{- range include "baton.ownModelFlags" $ | fromJsonArray }}{{ $_ = unset $flags . }}{{ end }}
{{- $_ = merge $flags (dict "discover-models" true "models-file" "/etc/baton/config/models.yaml") }}
{{- end }}
{{- /* The gRPC ports of the data-parallel ranks come first. */}}
{{- if ne $component "router" }}{{ $_ = merge $flags (dict "kv-port" (add 8000 (dig "data-parallel-size" 1 $flags)) "metrics-port" 9400) }}{{ end }}
{{- toYaml $flags }}
{{- end }}

{{/* A router that discovers its models takes these from their nodes. */}}
{{- define "baton.ownModelFlags" -}}
["model", "revision", "served-model-name", "model-version", "load-format", "weights-digest", "lora-modules", "runner",
 "hf-overrides", "language-model-only", "mm-processor-kwargs", "chat-template", "tool-call-parser", "reasoning-parser",
 "default-chat-template-kwargs", "generation-config", "override-generation-config"]
{{- end }}

{{/* The parallel sizes, as YAML. A vision tower runs in one process, whatever those of the language model are. */}}
{{- define "baton.sizes" -}}
{{- $flags := has (last .) (list "router" "encode") | ternary dict (include "baton.config" . | fromYaml) -}}
hosts: {{ dig "nnodes" 1 $flags | int }}
workers: {{ mul (dig "tensor-parallel-size" 1 $flags) (dig "pipeline-parallel-size" 1 $flags) (dig "data-parallel-size" 1 $flags) }}
{{- end }}

{{/* The number of workers in each pod. */}}
{{- define "baton.workers" -}}
{{- $sizes := include "baton.sizes" . | fromYaml }}
{{- div $sizes.workers $sizes.hosts }}
{{- end }}

{{/* What runs the component. A StatefulSet has the first pod of each group of hosts. */}}
{{- define "baton.kind" -}}
{{- gt (include "baton.sizes" . | fromYaml).hosts 1.0 | ternary "StatefulSet" "Deployment" }}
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
  source: {configMap: {name: {{ include "baton.objectName" . }}}}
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
        {{- range $file, $secret := eq $component "router" | ternary (dict "api-keys" $.Values.apiKeysFile "state" $.Values.state.password) dict }}
        {{- if include "baton.isSet" $secret }}
        - {{ include "baton.secretFile" (list $ $secret $file) }}
        {{- end }}
        {{- end }}
{{- /* A router that discovers its models needs none of their files. */}}
{{- if or (ne $component "router") (not $.Values.models) }}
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
{{- end }}
{{- if eq $component "router" }}
{{- with include "baton.volumeSource" (list $ $.Values.state "state") }}
state:
  mount: {mountPath: /state}
  source: {{ . }}
{{- end }}
{{- else }}
shared-memory:
  mount: {mountPath: /dev/shm}
  source: {emptyDir: {medium: Memory, sizeLimit: {{ (get $.Values $component).sharedMemory | default (printf "%dMi" (max 1024 (mul (include "baton.isCuda" . | empty | ternary 128 1024) (include "baton.workers" .)))) | toJson }}}}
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

{{/* The annotations that make a pod restart when its settings change, or that tell Prometheus of it. */}}
{{- define "baton.podAnnotations" -}}
{{- $ := index . 0 }}{{ $isRouter := eq (last .) "router" -}}
checksum/config: {{ include "baton.config" . | sha256sum | trunc 16 | quote }}
checksum/secrets: {{ include "baton.secretsChecksum" (list $.Values.model.token (and $isRouter $.Values.apiKeys)) | quote }}
{{- if and $isRouter $.Values.monitoring.scrapeAnnotations (not $.Values.monitoring.serviceMonitor.enabled) }}
prometheus.io/scrape: "true"
prometheus.io/port: "8000"
prometheus.io/path: /metrics
{{- end }}
{{- end }}

{{/* The template of a router's or a node's pod. Takes (list ROOT COMPONENT STOPS-FIRST), the last of which says whether
an old pod stops before its successor starts. */}}
{{- define "baton.podTemplate" -}}
{{- $ := index . 0 }}{{ $component := index . 1 }}{{ $stopsFirst := index . 2 }}{{ $both := list $ $component }}
{{- $own := include "baton.withResources" $both | fromJson }}
{{- $mounts := list }}{{ $volumes := list }}
{{- range $name, $volume := include "baton.volumes" $both | fromYaml }}
{{- $mounts = append $mounts (set $volume.mount "name" $name) }}{{ $volumes = append $volumes (set $volume.source "name" $name) }}
{{- end -}}
metadata:
  {{- include "baton.podMetadata" (list $ $component (include "baton.podAnnotations" $both | fromYaml)) | nindent 2 }}
spec:
  {{- include "baton.podSpec" $both | nindent 2 }}
  {{- with $own.initContainers }}
  initContainers:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- /* Most clusters taint their GPU machines, and some add no toleration by themselves. */}}
  {{- if and (include "baton.isCuda" $both) (not $own.tolerations) }}
  tolerations: [{key: {{ $own.gpuResource }}, operator: Exists, effect: NoSchedule}]
  {{- end }}
  terminationGracePeriodSeconds: {{ int $own.terminationGracePeriodSeconds }}
  containers:
    - name: {{ $component }}
      {{- include "baton.servingImage" $both | nindent 6 }}
      args: [{{ $component }}, --config, /etc/baton/config/baton.yaml]
      {{- if eq $component "router" }}
      ports: [{name: http, containerPort: 8000}]
      {{- /* Proxies go on sending it requests until they hear that it is leaving. */}}
      lifecycle: {preStop: {sleep: {seconds: {{ min 10 (div $own.terminationGracePeriodSeconds 2) }}}}}
      {{- else }}
      ports:
        - {name: grpc, containerPort: 8000}
        - {name: kv, containerPort: {{ get (include "baton.config" $both | fromYaml) "kv-port" }}}
        - {name: metrics, containerPort: 9400}
      {{- if and (eq $component "decode") $stopsFirst }}
      {{- /* In a change of model it stays for the old routers, but only if it has heard from a new one by then. */}}
      lifecycle: {preStop: {sleep: {seconds: {{ min 30 (div $own.terminationGracePeriodSeconds 2) }}}}}
      {{- end }}
      {{- end }}
      {{- include "baton.probes" $both | nindent 6 }}
      {{- include "baton.container" (list $own (include "baton.env" $both) (toYaml $mounts)) | nindent 6 }}
    {{- with $own.sidecars }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  volumes:
    {{- include "baton.withOwn" (list (toYaml $volumes) $own.volumes "name") | nindent 4 }}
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
