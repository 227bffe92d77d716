apiVersion: v2
name: baton
description: Serves large language models from separate prefill and decode pools
type: application
version: 0.1.0
appVersion: 0.1.0
# For the preStop sleep
kubeVersion: ">=1.30.0-0"
