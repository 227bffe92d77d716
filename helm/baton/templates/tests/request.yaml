apiVersion: v1
kind: Pod
metadata:
  {{- include "baton.metadata" (list $ "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "baton.podSpec" (list $ "router") | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: request
      {{- include "baton.image" (list .Values.image .Chart.AppVersion) | nindent 6 }}
      command:
        - python
        - -c
        - |
          import os, httpx
          key = os.environ.get("BATON_API_KEY", "none").split(",")[0].strip()
          response = httpx.post(
              "http://{{ include "baton.fullname" . }}:{{ .Values.service.port }}/v1/completions",
              json={"prompt": "The capital of France is", "max_tokens": 8, "temperature": 0},
              headers={"authorization": f"Bearer {key}"},
              timeout=120,
          )
          print(response.text)
          response.raise_for_status()
      {{- $resources := dict "requests" (dict "cpu" "10m" "memory" "64Mi") "limits" (dict "memory" "128Mi") }}
      {{- $own := dict "resources" $resources "securityContext" .Values.router.securityContext }}
      {{- include "baton.container" (list $own (include "baton.optionalVariable" (list $ .Values.apiKeys "BATON_API_KEY")) "[]") | nindent 6 }}
