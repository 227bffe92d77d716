# Goes on top of gpu-tcp.yaml, and moves KV with NIXL over RDMA. This has never run.
flags:
  connector: nixl
prefill: &rdma
  resources:
    # The name is the one that your RDMA device plug-in gives it.
    limits: {rdma/ib: 1}
  # The whole KV cache is pinned. A capability takes effect only for root, so these pods need a namespace
  # with the `privileged` profile. Drop these two keys if the container runtime has no limit on locked memory.
  podSecurityContext: {runAsNonRoot: false, runAsUser: 0}
  securityContext:
    capabilities: {add: [IPC_LOCK]}
decode: *rdma
