{{- /* What the schema cannot say of each model's values. This renders nothing. */}}
{{- define "baton.checkModel" }}
{{- $where := .Model.id | empty | ternary "" (printf "In the values of %s: " .Model.title) }}
{{- range $name := append (include "baton.pools" . | fromJsonArray) "router" }}
{{- $own := get $.Values $name }}
{{- $isPlanned := and $.Values.planner.enabled (not $.Values.planner.dryRun) (has $name (list "prefill" "decode")) }}
{{- if and $isPlanned $own.autoscaling.enabled }}
{{- fail (print $where (printf "The planner and %s.autoscaling would both scale that pool. Turn one off, or set planner.dryRun." $name)) }}
{{- end }}
{{- if and (or $isPlanned $own.autoscaling.enabled) (not (kindIs "invalid" $own.replicas)) }}
{{- fail (print $where (printf "%s.replicas pins a pool that is scaled automatically. Set it to null." $name)) }}
{{- end }}
{{- range concat ($own.initContainers | default list) ($own.sidecars | default list) }}
{{- if eq .name $name }}{{ fail (print $where (printf "The main container of %s has that name already. Rename yours." $name)) }}{{ end }}
{{- end }}
{{- with $own.autoscaling.keda }}
{{- if and .enabled (not $own.autoscaling.enabled) }}{{ fail (print $where (printf "%s.autoscaling.keda needs %s.autoscaling.enabled." $name $name)) }}{{ end }}
{{- if and .enabled $own.autoscaling.metrics }}{{ fail (print $where (printf "%s.autoscaling.metrics is for a plain autoscaler. With KEDA, set keda.triggers." $name)) }}{{ end }}
{{- if and .enabled (not .triggers) (not .prometheusUrl) }}{{ fail (print $where (printf "%s.autoscaling.keda needs a prometheusUrl, or triggers." $name)) }}{{ end }}
{{- end }}
{{- if gt (int $own.autoscaling.minReplicas) (int $own.autoscaling.maxReplicas) }}
{{- fail (print $where (printf "%s.autoscaling.minReplicas is above maxReplicas." $name)) }}
{{- end }}
{{- end }}

{{- $flags := dict }}
{{- range $name := include "baton.pools" . | fromJsonArray }}
{{- with get $.Values.planner $name }}
{{- if gt (int .min) (int .max) }}{{ fail (print $where (printf "planner.%s.min is above its max." $name)) }}{{ end }}
{{- end }}
{{- $_ := set $flags $name (include "baton.config" (list $ $name) | fromYaml) }}
{{- if and (eq (dig $name "connector" "" $flags) "store") (not (get $flags $name).store) }}
{{- fail (print $where "The store connector needs a store. Set kvStore.volume or kvStore.claim.size.") }}
{{- end }}
{{- $sizes := include "baton.sizes" (list $ $name) | fromYaml }}
{{- if mod $sizes.workers $sizes.hosts }}
{{- fail (print $where (printf "%s has %d workers, which nnodes of %d does not divide. Change one of the sizes." $name (int $sizes.workers) (int $sizes.hosts))) }}
{{- end }}
{{- if and (gt (dig $name "data-parallel-size" 1 $flags | int) 1) (not (dig $name "enable-expert-parallel" false $flags)) }}
{{- fail (print $where (printf "%s has a data-parallel-size, which needs enable-expert-parallel. For independent nodes, raise replicas." $name)) }}
{{- end }}
{{- if gt $sizes.hosts 1.0 }}
{{- if (get $.Values $name).strategy }}{{ fail (print $where (printf "%s.strategy is for a Deployment, and groups of hosts are replaced one at a time. Drop it." $name)) }}{{ end }}
{{- if kindIs "string" (get $.Values $name).disruptionBudget.maxUnavailable }}{{ fail (print $where (printf "%s.disruptionBudget.maxUnavailable counts groups of hosts. Give a number." $name)) }}{{ end }}
{{- /* The name of a StatefulSet has at most 52 characters, and that of a group's ends in -NNN-host. */}}
{{- if gt (len (include "baton.objectName" (list $ $name))) 43 }}{{ fail (print $where (printf "The release's name is too long for the pods of %s's groups. Set a fullnameOverride of at most 35 characters, less any name in `models`." $name)) }}{{ end }}
{{- end }}
{{- $gpus := include "baton.gpus" (get $.Values $name) | int }}{{ $workers := include "baton.workers" (list $ $name) | int }}
{{- $own := get $.Values $name }}
{{- if eq (dig $name "device" "" $flags) "cuda" }}
{{- if and (not $gpus) (hasKey (($own.resources | default dict).requests | default dict) $own.gpuResource) }}
{{- fail (print $where (printf "%s.resources.requests names GPUs, which the chart sets from the parallel sizes. Drop it." $name)) }}
{{- end }}
{{- end }}
{{- if and $gpus (lt $gpus $workers) }}
{{- fail (print $where (printf "%s has %d workers in a pod, but its limits name only %d GPUs. Drop that limit, and set flags.device to cuda." $name $workers $gpus)) }}
{{- end }}
{{- include "baton.checkResources" (list $ $name $where) }}
{{- end }}
{{- $placement := .Model.placement | default (get (include "baton.config" (list $ "router") | fromYaml) "placement") }}
{{- if and .Values.planner.enabled (eq $placement "local") (gt (int .Values.planner.prefill.max) 0) }}
{{- fail (print $where "With local placement, prefill nodes get no work. Set planner.prefill.min and max to 0.") }}
{{- end }}
{{- range $flag := list "connector" "block-size" "dtype" "kv-cache-dtype" "quantization" "device" "load-format" }}
{{- if ne (get $flags.prefill $flag | toString) (get $flags.decode $flag | toString) }}
{{- fail (print $where (printf "The pools can exchange KV only if they agree on %s. Set it in the top-level flags." $flag)) }}
{{- end }}
{{- end }}
{{- range $flag := .Values.encode.enabled | ternary (list "connector" "dtype" "load-format") list }}
{{- if ne (get $flags.encode $flag | toString) (get $flags.decode $flag | toString) }}
{{- fail (print $where (printf "The encode pool can serve the others only if they agree on %s. Set it in the top-level flags." $flag)) }}
{{- end }}
{{- end }}
{{- with .Values.model }}
{{- if and .folder.volume (or .revision (and (not $.Model.isDiscovered) (or .cache.volume .cache.claim.size))) }}
{{- fail (print $where "model.revision and model.cache are for the hub, and model.folder replaces it. Keep one of the two.") }}
{{- end }}
{{- if and .folder.path (not .folder.volume) }}{{ fail (print $where "model.folder.path needs model.folder.volume.") }}{{ end }}
{{- end }}
{{- if and (or .Values.lora.volume .Values.lora.maxLoras) (not (or .Values.lora.modules (get $flags.decode "allowed-lora-sources"))) }}{{ fail (print $where "lora.volume and lora.maxLoras need lora.modules, or allowed-lora-sources in the flags.") }}{{ end }}
{{- range $name, $source := .Values.lora.modules }}
{{- if and (hasPrefix "." $source) (not $.Values.lora.volume) }}{{ fail (print $where (printf "lora.modules.%s is a path, so it needs lora.volume." $name)) }}{{ end }}
{{- end }}
{{- if and .Values.slo.ttftMsPer1kTokens (not .Values.slo.ttftMs) }}{{ fail (print $where "slo.ttftMsPer1kTokens needs slo.ttftMs.") }}{{ end }}
{{- if and .Values.planner.enabled (include "baton.isSet" .Values.apiKeysFile) (not (include "baton.isSet" .Values.apiKeys)) }}
{{- fail (print $where "The planner needs an operator's key. Set apiKeys beside apiKeysFile.") }}
{{- end }}
{{- end }}
{{- include "baton.forEachModel" (list . "baton.checkModel") }}

{{- $titles := dict }}{{ $shares := dict }}
{{- range include "baton.models" . | fromJsonArray }}
{{- $title := .title }}
{{- with get $titles .id }}{{ fail (printf "The objects of %s and %s would have the same names. Rename one." . $title) }}{{ end }}
{{- $_ := set $titles .id .title }}
{{- if .version }}{{ $_ = set $shares .name (addf (get $shares .name | default 0) (.share | default 0)) }}{{ end }}
{{- end }}
{{- range $name, $total := $shares }}
{{- if not $total }}{{ fail (printf "No version of %s has a share above 0." $name) }}{{ end }}
{{- end }}
{{- if .Values.models }}
{{- $name := include "baton.modelName" . }}
{{- if hasKey .Values.models $name }}{{ fail (printf "%s is both model.name and an entry of models. Keep one." $name) }}{{ end }}
{{- if and (not $name) (or .Values.model.revision .Values.lora.modules .Values.lora.volume) }}
{{- fail "model.revision and lora belong to model.name, which is not set. Move them into an entry of models." }}
{{- end }}
{{- range include "baton.ownModelFlags" . | fromJsonArray }}
{{- if get $.Values.router.flags . }}{{ fail (printf "With models, the nodes describe their model. Move router.flags.%s to that model's flags." .) }}{{ end }}
{{- end }}
{{- if get .Values.flags "served-model-name" }}{{ fail "flags.served-model-name would name every model. Move it to the flags of one model's pools." }}{{ end }}
{{- end }}
