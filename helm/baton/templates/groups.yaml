{{- /*
A pool whose nodes span several hosts. Its StatefulSet has only each group's first pod, the leader, so its replicas count
groups. A leader's init container creates a StatefulSet for the group's other pods, which goes when the leader does.
*/}}

{{- /* That second StatefulSet, as JSON. Takes (list ROOT COMPONENT). */}}
{{- define "baton.followers" -}}
{{- $ := index . 0 }}{{ $component := index . 1 }}{{ $name := include "baton.objectName" . }}
{{- $selector := merge (dict "baton/host" "follower" "baton/leader" "$(LEADER_POD)") (include "baton.selector" . | fromYaml) }}
{{- $pod := include "baton.podTemplate" (list $ $component false) | fromYaml }}
{{- $_ := set $pod.metadata "labels" (merge (deepCopy $selector) $pod.metadata.labels) }}
{{- $container := first $pod.spec.containers }}
{{- $index := dict "fieldRef" (dict "fieldPath" "metadata.labels['apps.kubernetes.io/pod-index']") }}
{{- $rank := dict "name" "BATON_NODE_RANK" "valueFrom" $index }}
{{- $leader := dict "name" "BATON_MASTER_ADDR" "value" (printf "$(LEADER_POD).%s" $name) }}
{{- $_ = set $container "env" (concat $container.env (list $rank $leader)) }}
{{- $spec := dict "replicas" (sub (include "baton.sizes" . | fromYaml).hosts 1) "ordinals" (dict "start" 1) }}
{{- $_ = merge $spec (dict "serviceName" $name "podManagementPolicy" "Parallel" "selector" (dict "matchLabels" $selector) "template" $pod) }}
{{- $metadata := dict "name" "$(LEADER_POD)-host" "labels" (merge (deepCopy $selector) ($.Values.commonLabels | default dict)) }}
{{- dict "apiVersion" "apps/v1" "kind" "StatefulSet" "metadata" $metadata "spec" $spec | toJson }}
{{- end }}

{{- /* Only this container gets the token that may create it. Takes (list ROOT COMPONENT). */}}
{{- define "baton.followersContainer" -}}
{{- $ := index . 0 -}}
name: create-followers
{{ include "baton.servingImage" . }}
command: [tini, --, python, -m, baton.launcher.follower_pods]
env:
  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
  - {name: FOLLOWERS, valueFrom: {fieldRef: {fieldPath: "metadata.annotations['baton/followers']"}}}
volumeMounts: [{name: kubernetes-api, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}]
resources: {requests: {cpu: 20m, memory: 192Mi}, limits: {memory: 512Mi}}
terminationMessagePolicy: FallbackToLogsOnError
securityContext: {{ (get $.Values (last .)).securityContext | default dict | toJson }}
{{- end }}

{{- define "baton.apiVolume" -}}
name: kubernetes-api
projected:
  sources:
    - serviceAccountToken: {path: token, expirationSeconds: 600}
    - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
    - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
{{- end }}

{{- define "baton.groups" }}
{{- $ := first . }}{{ $component := last . }}{{ $account := include "baton.serviceAccount" (list $ "leader") }}
{{- $both := list $ $component }}{{ $own := get $.Values $component }}
{{- if eq (include "baton.kind" $both) "StatefulSet" }}
{{- $selector := merge (dict "baton/host" "leader") (include "baton.selector" $both | fromYaml) }}
{{- $pod := include "baton.podTemplate" (list $ $component true) | fromYaml }}
{{- $_ := set $pod.metadata "labels" (merge (deepCopy $selector) $pod.metadata.labels) }}
{{- $_ = set $pod.metadata.annotations "baton/followers" (include "baton.followers" $both) }}
{{- $_ = set $pod.spec "serviceAccountName" $account }}
{{- $_ = set $pod.spec "initContainers" (prepend ($pod.spec.initContainers | default list) (include "baton.followersContainer" $both | fromYaml)) }}
{{- $_ = set $pod.spec "volumes" (append $pod.spec.volumes (include "baton.apiVolume" $ | fromYaml)) }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "baton.metadata" $both | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" $own.replicas) }}
  replicas: {{ $own.replicas }}
  {{- end }}
  serviceName: {{ include "baton.objectName" $both }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  minReadySeconds: 3
  template:
    {{- toYaml $pod | nindent 4 }}
---
{{- /* Followers find their leader by this, before it is ready. */}}
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" $both | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- toYaml $selector | nindent 4 }}
  ports: [{name: hosts, port: 29501}]
{{- end }}
{{- end }}

{{- $groups := include "baton.forEachComponent" (list . "baton.groups") }}
{{- if $groups }}
{{- $groups }}
{{- $both := list $ "leader" }}{{ $account := include "baton.serviceAccount" $both }}
{{- if not .Values.serviceAccount.existingName }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "baton.metadata" $both | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "baton.metadata" $both | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [create, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "baton.metadata" $both | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "baton.objectName" $both }}}
subjects: [{kind: ServiceAccount, name: {{ $account }}, namespace: {{ .Release.Namespace | quote }}}]
{{- end }}
