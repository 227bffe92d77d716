{{- /* What the schema cannot say. This renders nothing. */}}

{{- $keys := dict }}
{{- range $name, $secret := dict "model.token" .Values.model.token "apiKeys" .Values.apiKeys "apiKeysFile" .Values.apiKeysFile "state.password" .Values.state.password "clusterToken" .Values.clusterToken "redis.password" .Values.redis.password }}
{{- if and $secret.value $secret.existingSecret }}{{ fail (printf "%s has both a value and an existingSecret. Keep one." $name) }}{{ end }}
{{- $place := printf "%s/%s" (include "baton.secretName" (list $ $secret)) $secret.key }}
{{- with get $keys $place }}{{ fail (printf "%s and %s would share one key of a Secret. Change one's key." . $name) }}{{ end }}
{{- $_ := set $keys $place $name }}
{{- end }}
{{- range $name, $store := dict "model.cache" .Values.model.cache "kvStore" .Values.kvStore "state" .Values.state }}
{{- if and $store.volume $store.claim.size }}{{ fail (printf "%s has both a volume and a claim.size. Keep one." $name) }}{{ end }}
{{- end }}

{{- if regexMatch "://[^/:]*:[^/]*@|[?&]password=" .Values.redis.externalUrl }}
{{- fail "redis.externalUrl would put its password in a ConfigMap. Move it to redis.password." }}
{{- end }}
{{- with .Values.state }}
{{- if and .redisUrl (or .volume .claim.size) }}{{ fail "state has both a redisUrl and a volume. Keep one." }}{{ end }}
{{- if and (include "baton.isSet" .password) (not .redisUrl) }}{{ fail "state.password needs state.redisUrl." }}{{ end }}
{{- if regexMatch "://[^/:]*:[^/]*@|[?&]password=" .redisUrl }}{{ fail "state.redisUrl would put its password in a ConfigMap. Move it to state.password." }}{{ end }}
{{- end }}
{{- if and .Values.ingress.enabled .Values.ingress.tlsSecretName (not .Values.ingress.host) }}{{ fail "ingress.tlsSecretName needs ingress.host." }}{{ end }}
{{- if and .Values.httpRoute.enabled (not .Values.httpRoute.parentRefs) }}{{ fail "httpRoute needs parentRefs, which name its Gateway." }}{{ end }}

{{- range $name, $_ := .Values.commonLabels }}
{{- if regexMatch "^(app.kubernetes.io/(name|instance|component|version|managed-by)|helm.sh/chart)$" $name }}{{ fail (printf "The chart sets the label %s itself. Drop it from commonLabels." $name) }}{{ end }}
{{- end }}
{{- if and .Values.serviceAccount.existingName .Values.serviceAccount.annotations }}
{{- fail "serviceAccount.annotations are for the account that the chart makes. Put them on the existing one." }}
{{- end }}

{{- $hasKeys := or (include "baton.isSet" .Values.apiKeys) (include "baton.isSet" .Values.apiKeysFile) }}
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
