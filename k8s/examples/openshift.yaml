# OpenShift picks each pod's user and group itself. This has been rendered, and never run there.
router: &anyUser
  podSecurityContext: {runAsUser: null, runAsGroup: null, fsGroup: null}
prefill: *anyUser
decode: *anyUser
planner: *anyUser
redis: *anyUser
