{{/* A node's image and resources, which follow from its device and its workers. Each of these takes (list ROOT COMPONENT). */}}

{{- define "baton.isCuda" -}}
{{- if and (ne (last .) "router") (eq (include "baton.config" . | fromYaml | dig "device" "") "cuda") }}true{{ end }}
{{- end }}

{{/* A tag or a digest in `image` is taken as it is, since the chart cannot know what that image holds. */}}
{{- define "baton.servingImage" -}}
{{- $ := first . }}{{ $image := $.Values.image }}{{ $tag := $.Chart.AppVersion }}
{{- if include "baton.isCuda" . }}
{{- $cuda := $.Values.cudaImage }}{{ $tag = print $tag "-cuda" }}
{{- $image = merge (dict "repository" ($cuda.repository | default $image.repository)) $image }}
{{- if or $cuda.tag $cuda.digest }}{{ $_ := set $image "tag" $cuda.tag }}{{ $_ = set $image "digest" $cuda.digest }}{{ end }}
{{- end }}
{{- include "baton.image" (list $image $tag) }}
{{- end }}

{{/* The host memory of a pod's --swap-space, in GiB. A bare number up to 1024 is in GiB already. */}}
{{- define "baton.swapGiB" -}}
{{- $flags := include "baton.config" . | fromYaml }}
{{- $bytes := include "baton.bytes" (list (dig "swap-space" 0 $flags) 1024) | float64 }}
{{- $perRank := le $bytes 1024.0 | ternary $bytes (divf $bytes 1073741824) }}
{{- $ranks := divf (dig "data-parallel-size" 1 $flags) (dig "nnodes" 1 $flags) | ceil }}
{{- mulf $perRank $ranks | ceil | int }}
{{- end }}

{{/* The component's values as JSON, with each `auto` among its resources filled in, and the GPUs that its flags imply. */}}
{{- define "baton.withResources" -}}
{{- $own := get (first .).Values (last .) | deepCopy }}
{{- if ne (last .) "router" }}
{{- $resources := $own.resources | default dict }}{{ $workers := include "baton.workers" . | int }}
{{- $requests := $resources.requests | default dict }}{{ $limits := $resources.limits | default dict }}
{{- $cpu := 1 }}{{ $memory := "2Gi" }}
{{- if or (include "baton.isCuda" .) (ne (include "baton.gpus" $own) "0") }}
{{- /* Each worker has a process with CUDA's libraries and its staging buffers, beside the node's own process. */}}
{{- $cpu = add 1 (mul 2 $workers) }}{{ $memory = printf "%dGi" (add 4 (mul 8 $workers) (include "baton.swapGiB" .)) }}
{{- if eq (include "baton.gpus" $own) "0" }}{{ $_ := set $limits $own.gpuResource $workers }}{{ end }}
{{- end }}
{{- $given := dict "request" (toString $requests.memory) "limit" (toString $limits.memory) }}
{{- $bytes := include "baton.bytes" (list $memory 1000) | int64 }}
{{- /* A size that is filled in gives way to one that is given, so that the request is never above the limit. */}}
{{- if eq $given.request "auto" }}
{{- $isLower := and (regexMatch "^[0-9]" $given.limit) (lt (include "baton.bytes" (list $limits.memory 1000) | int64) $bytes) }}
{{- $_ := set $requests "memory" ($isLower | ternary $limits.memory $memory) }}
{{- end }}
{{- if eq $given.limit "auto" }}
{{- $isHigher := and (regexMatch "^[0-9]" $given.request) (gt (include "baton.bytes" (list $requests.memory 1000) | int64) $bytes) }}
{{- $_ := set $limits "memory" ($isHigher | ternary $requests.memory $memory) }}
{{- end }}
{{- if eq (toString $requests.cpu) "auto" }}
{{- $isLower := and $limits.cpu (lt (include "baton.cores" $limits.cpu | float64) (float64 $cpu)) }}
{{- $_ := set $requests "cpu" (empty $isLower | ternary $cpu $limits.cpu) }}
{{- end }}
{{- with $requests }}{{ $_ := set $resources "requests" . }}{{ end }}
{{- with $limits }}{{ $_ := set $resources "limits" . }}{{ end }}
{{- $_ := set $own "resources" $resources }}
{{- end }}
{{- toJson $own }}
{{- end }}

{{/* The cores in a quantity such as 500m. Takes it alone. */}}
{{- define "baton.cores" -}}
{{- $text := toString . }}{{ divf (trimSuffix "m" $text) (hasSuffix "m" $text | ternary 1000 1) }}
{{- end }}

{{/* Fails for a pod that could never start. Takes (list ROOT COMPONENT MESSAGE-PREFIX). */}}
{{- define "baton.checkResources" -}}
{{- $ := first . }}{{ $name := index . 1 }}{{ $where := last . }}{{ $both := list $ $name }}
{{- $own := include "baton.withResources" $both | fromJson }}{{ $flags := include "baton.config" $both | fromYaml }}
{{- $limit := dig "limits" "memory" "" $own.resources }}{{ $request := dig "requests" "memory" "" $own.resources }}
{{- $bytes := include "baton.bytes" (list ($limit | default "1Pi") 1000) | int64 }}{{ $gib := 1073741824 }}
{{- if gt (include "baton.bytes" (list ($request | default 0) 1000) | int64) $bytes }}
{{- fail (printf "%s%s.resources requests %v of memory, which is above its limit of %v." $where $name $request $limit) }}
{{- end }}
{{- if and (include "baton.isCuda" $both) (not (or $.Values.cudaImage.repository $.Values.cudaImage.tag $.Values.cudaImage.digest $.Values.image.digest)) (eq (toString $.Values.image.tag) $.Chart.AppVersion) }}
{{- fail (printf "%simage.tag names the image for CPUs, and %s has device: cuda. Drop the tag, or set cudaImage.tag." $where $name) }}
{{- end }}
{{- if and (ne (include "baton.gpus" $own) "0") (ne (dig "device" "" $flags) "cpu") }}
{{- $least := add 1 (mul 2 (include "baton.workers" $both)) (include "baton.swapGiB" $both) }}
{{- if lt $bytes (mul $least $gib) }}
{{- fail (printf "%s%s has a memory limit of %v, and its GPU workers and swap space need at least %dGi. Raise it, or set it to auto." $where $name $limit $least) }}
{{- end }}
{{- if not (has (dig "kernels" "auto" $flags) (list "auto" "triton" "reference")) }}
{{- fail (printf "%s%s has GPUs, and its kernels are for a CPU. Drop that flag." $where $name) }}
{{- end }}
{{- else if and (ne $name "encode") (ne (toString $own.replicas) "0") }}
{{- /* The chart cannot read the model, but most names have its size. Even at 4 bits, a billion weights take 0.5 GB. */}}
{{- $billions := regexFind "[-_/x][0-9]+(\\.[0-9]+)?b([-_]|$)" (lower $.Values.model.name) | regexFind "[0-9.]+" | float64 }}
{{- $least := divf (mulf $billions 5e8) (include "baton.sizes" $both | fromYaml).hosts }}
{{- if gt $least (float64 $bytes) }}
{{- fail (printf "%s%s would run %s on CPUs with %v of memory, and in 16 bits its weights take about %.0f GB. Set flags.device to cuda, or raise %s.resources.limits.memory." $where $name $.Values.model.name $limit (mulf $billions 2) $name) }}
{{- end }}
{{- end }}
{{- end }}
