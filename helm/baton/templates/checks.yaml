{{- /* What the schema cannot say. This renders nothing. */}}
{{- range $name := include "baton.servingComponents" . | fromJsonArray }}
{{- $own := get $.Values $name }}
{{- $isPlanned := and $.Values.planner.enabled (not $.Values.planner.dryRun) (has $name (list "prefill" "decode")) }}
{{- if and $isPlanned $own.autoscaling.enabled }}
{{- fail (printf "The planner and %s.autoscaling would both scale that pool. Turn one off, or set planner.dryRun." $name) }}
{{- end }}
{{- if and (or $isPlanned $own.autoscaling.enabled) (not (kindIs "invalid" $own.replicas)) }}
{{- fail (printf "%s.replicas pins a pool that is scaled automatically. Set it to null." $name) }}
{{- end }}
{{- if gt (int $own.autoscaling.minReplicas) (int $own.autoscaling.maxReplicas) }}
{{- fail (printf "%s.autoscaling.minReplicas is above maxReplicas." $name) }}
{{- end }}
{{- end }}

{{- $flags := dict }}
{{- range $name := without (include "baton.servingComponents" . | fromJsonArray) "router" }}
{{- with get $.Values.planner $name }}
{{- if gt (int .min) (int .max) }}{{ fail (printf "planner.%s.min is above its max." $name) }}{{ end }}
{{- end }}
{{- $_ := set $flags $name (include "baton.config" (list $ $name) | fromYaml) }}
{{- if and (eq (dig $name "connector" "" $flags) "store") (not (get $flags $name).store) }}
{{- fail "The store connector needs a store. Set kvStore.volume or kvStore.claim.size." }}
{{- end }}
{{- $sizes := include "baton.sizes" (list $ $name) | fromYaml }}
{{- if mod $sizes.workers $sizes.hosts }}
{{- fail (printf "%s has %d workers, which nnodes of %d does not divide. Change one of the sizes." $name (int $sizes.workers) (int $sizes.hosts)) }}
{{- end }}
{{- if and (gt (dig $name "data-parallel-size" 1 $flags | int) 1) (not (dig $name "enable-expert-parallel" false $flags)) }}
{{- fail (printf "%s has a data-parallel-size, which needs enable-expert-parallel. For independent nodes, raise replicas." $name) }}
{{- end }}
{{- if gt $sizes.hosts 1.0 }}
{{- if (get $.Values $name).strategy }}{{ fail (printf "%s.strategy is for a Deployment, and groups of hosts are replaced one at a time. Drop it." $name) }}{{ end }}
{{- if kindIs "string" (get $.Values $name).disruptionBudget.maxUnavailable }}{{ fail (printf "%s.disruptionBudget.maxUnavailable counts groups of hosts. Give a number." $name) }}{{ end }}
{{- /* The name of a StatefulSet has at most 52 characters, and that of a group's ends in -NNN-host. */}}
{{- if gt (len (printf "%s-%s" (include "baton.fullname" $) $name)) 43 }}{{ fail (printf "The release's name is too long for the pods of %s's groups. Set a fullnameOverride of at most 35 characters." $name) }}{{ end }}
{{- end }}
{{- $gpus := include "baton.gpus" (get $.Values $name) | int }}{{ $workers := include "baton.workers" (list $ $name) | int }}
{{- $own := get $.Values $name }}
{{- if eq (dig $name "device" "" $flags) "cuda" }}
{{- if not (or $.Values.image.tag $.Values.image.digest) }}{{ fail (printf "device: cuda needs the CUDA image. Build it with make image DEVICE=cuda, and set image.tag to %s-cuda." $.Chart.AppVersion) }}{{ end }}
{{- if and (not $gpus) (hasKey (($own.resources | default dict).requests | default dict) $own.gpuResource) }}
{{- fail (printf "%s.resources.requests names GPUs, which the chart sets from the parallel sizes. Drop it." $name) }}
{{- end }}
{{- end }}
{{- if and $gpus (lt $gpus $workers) }}
{{- fail (printf "%s has %d workers in a pod, but its limits name only %d GPUs. Drop that limit, and set flags.device to cuda." $name $workers $gpus) }}
{{- end }}
{{- end }}
{{- $placement := get (include "baton.config" (list $ "router") | fromYaml) "placement" }}
{{- if and .Values.planner.enabled (eq $placement "local") (gt (int .Values.planner.prefill.max) 0) }}
{{- fail "With local placement, prefill nodes get no work. Set planner.prefill.min and max to 0." }}
{{- end }}
{{- range $flag := list "connector" "block-size" "dtype" "kv-cache-dtype" "quantization" "device" "load-format" }}
{{- if ne (get $flags.prefill $flag | toString) (get $flags.decode $flag | toString) }}
{{- fail (printf "The pools can exchange KV only if they agree on %s. Set it in the top-level flags." $flag) }}
{{- end }}
{{- end }}
{{- range $flag := .Values.encode.enabled | ternary (list "connector" "dtype" "load-format") list }}
{{- if ne (get $flags.encode $flag | toString) (get $flags.decode $flag | toString) }}
{{- fail (printf "The encode pool can serve the others only if they agree on %s. Set it in the top-level flags." $flag) }}
{{- end }}
{{- end }}

{{- $keys := dict }}
{{- range $name, $secret := dict "model.token" .Values.model.token "apiKeys" .Values.apiKeys "clusterToken" .Values.clusterToken "redis.password" .Values.redis.password }}
{{- if and $secret.value $secret.existingSecret }}{{ fail (printf "%s has both a value and an existingSecret. Keep one." $name) }}{{ end }}
{{- $place := printf "%s/%s" (include "baton.secretName" (list $ $secret)) $secret.key }}
{{- with get $keys $place }}{{ fail (printf "%s and %s would share one key of a Secret. Change one's key." . $name) }}{{ end }}
{{- $_ := set $keys $place $name }}
{{- end }}
{{- range $name, $store := dict "model.cache" .Values.model.cache "kvStore" .Values.kvStore }}
{{- if and $store.volume $store.claim.size }}{{ fail (printf "%s has both a volume and a claim.size. Keep one." $name) }}{{ end }}
{{- end }}

{{- with .Values.model }}
{{- if and .folder.volume (or .revision .cache.volume .cache.claim.size) }}
{{- fail "model.revision and model.cache are for the hub, and model.folder replaces it. Keep one of the two." }}
{{- end }}
{{- if and .folder.path (not .folder.volume) }}{{ fail "model.folder.path needs model.folder.volume." }}{{ end }}
{{- end }}
{{- if and (or .Values.lora.volume .Values.lora.maxLoras) (not .Values.lora.modules) }}{{ fail "lora.volume and lora.maxLoras need lora.modules." }}{{ end }}
{{- range $name, $source := .Values.lora.modules }}
{{- if and (hasPrefix "." $source) (not $.Values.lora.volume) }}{{ fail (printf "lora.modules.%s is a path, so it needs lora.volume." $name) }}{{ end }}
{{- end }}
{{- if and .Values.slo.ttftMsPer1kTokens (not .Values.slo.ttftMs) }}{{ fail "slo.ttftMsPer1kTokens needs slo.ttftMs." }}{{ end }}
{{- if regexMatch "://[^/:]*:[^/]*@|[?&]password=" .Values.redis.externalUrl }}
{{- fail "redis.externalUrl would put its password in a ConfigMap. Move it to redis.password." }}
{{- end }}
{{- if and .Values.ingress.enabled .Values.ingress.tlsSecretName (not .Values.ingress.host) }}{{ fail "ingress.tlsSecretName needs ingress.host." }}{{ end }}
{{- if and .Values.httpRoute.enabled (not .Values.httpRoute.parentRefs) }}{{ fail "httpRoute needs parentRefs, which name its Gateway." }}{{ end }}

{{- $hasKeys := or .Values.apiKeys.value .Values.apiKeys.existingSecret }}
{{- range .Values.router.env }}
{{- if has .name (list "BATON_API_KEY" "VLLM_API_KEY") }}{{ $hasKeys = true }}{{ end }}
{{- end }}
{{- $exposures := dict "ingress" .Values.ingress.enabled "httpRoute" .Values.httpRoute.enabled }}
{{- $_ := set $exposures (print "service.type " .Values.service.type) (ne .Values.service.type "ClusterIP") }}
{{- range $name, $isExposed := $exposures }}
{{- if and $isExposed (not $hasKeys) (not $.Values.allowUnauthenticated) }}
{{- fail (printf "%s would expose the API with no key. Set apiKeys, or set allowUnauthenticated to true if that is meant." $name) }}
{{- end }}
{{- end }}
