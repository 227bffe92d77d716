{{- /* With only a file of keys, the pod would have no key of its own. */}}
{{- if or (include "baton.isSet" .Values.apiKeys) (not (include "baton.isSet" .Values.apiKeysFile)) }}
{{- $models := list }}
{{- range include "baton.models" . | fromJsonArray }}{{ $models = append $models (.isDiscovered | ternary (.title | default .name) "") }}{{ end -}}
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
          import io, os, wave, httpx
          key = os.environ.get("BATON_API_KEY", "none").split(",")[0].strip()
          client = httpx.Client(
              base_url="http://{{ include "baton.fullname" . }}:{{ .Values.service.port }}",
              headers={"authorization": f"Bearer {key}"},
              timeout=120,
          )
          recording = io.BytesIO()
          with wave.open(recording, "wb") as file:
              file.setparams((1, 2, 16000, 0, "NONE", ""))
              file.writeframes(bytes(range(256)) * 100)
          for model in {{ toJson $models }}:
              named = {"model": model} if model else {}
              # The chart does not know the model's task, so each is tried in turn.
              requests = {
                  "/v1/completions": {"json": {"prompt": "The capital of France is", "max_tokens": 8, "temperature": 0, **named}},
                  "/v1/embeddings": {"json": {"input": "Paris", "dimensions": 4, **named}},
                  "/classify": {"json": {"input": "Paris", **named}},
                  "/v1/audio/transcriptions": {"files": {"file": recording.getvalue()}, "data": named},
              }
              for path, body in requests.items():
                  response = client.post(path, **body)
                  if "unsupported_task" not in response.text:
                      break
              print(response.text)
              response.raise_for_status()
      {{- $resources := dict "requests" (dict "cpu" "10m" "memory" "64Mi") "limits" (dict "memory" "128Mi") }}
      {{- $own := dict "resources" $resources "securityContext" .Values.router.securityContext }}
      {{- include "baton.container" (list $own (include "baton.optionalVariable" (list $ .Values.apiKeys "BATON_API_KEY")) "[]") | nindent 6 }}
{{- end }}
