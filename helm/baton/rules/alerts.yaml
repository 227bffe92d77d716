# Prometheus loads this file as it is. The chart puts its own cluster in place of each `baton_cluster!=""`.
# A collector may replace `cluster` and `node` with its own, so the rules select by Baton's copies of them.
# They still group by `cluster`, so that Alertmanager can route on it.
groups:
  - name: baton
    rules:
      # The objective is that 90% of all requests meet their SLO, so the budget is 10%.
      # Each rate must hold over a long window, and still hold over a short one.
      - alert: BatonErrorBudgetBurn
        expr: |
          sum by (cluster, baton_cluster, model_name) (rate(baton_slo_requests_total{baton_cluster!="", outcome!="met"}[1h]))
            / sum by (cluster, baton_cluster, model_name) (rate(baton_slo_requests_total{baton_cluster!=""}[1h])) > 3 * 0.1
          and
          sum by (cluster, baton_cluster, model_name) (rate(baton_slo_requests_total{baton_cluster!="", outcome!="met"}[5m]))
            / sum by (cluster, baton_cluster, model_name) (rate(baton_slo_requests_total{baton_cluster!=""}[5m])) > 3 * 0.1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} in {{ $labels.baton_cluster }} burns its error budget at over three times the allowed rate."
          description: >-
            On the SLO dashboard, see whether requests are shed, late or failing. Sheds for ttft_slo call for
            more prefill nodes, and those for tpot_slo or others_slo for more decode nodes. If the pools are
            idle, the SLO is too tight for this model. For failures, read the routers' logs.

      - alert: BatonErrorBudgetSlowBurn
        expr: |
          sum by (cluster, baton_cluster, model_name) (rate(baton_slo_requests_total{baton_cluster!="", outcome!="met"}[1d]))
            / sum by (cluster, baton_cluster, model_name) (rate(baton_slo_requests_total{baton_cluster!=""}[1d])) > 0.1
          and
          sum by (cluster, baton_cluster, model_name) (rate(baton_slo_requests_total{baton_cluster!="", outcome!="met"}[2h]))
            / sum by (cluster, baton_cluster, model_name) (rate(baton_slo_requests_total{baton_cluster!=""}[2h])) > 0.1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} in {{ $labels.baton_cluster }} has missed its objective over the last day."
          description: >-
            The pools are too small for the daily peak. Scale them, or raise the planner's bounds.
            `baton simulate --find pools` says how many nodes a load needs.

      - alert: BatonNoReadyDecodeNode
        expr: max by (cluster, baton_cluster, model_name) (baton_nodes{baton_cluster!="", role="decode", state="ready"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No router of {{ $labels.baton_cluster }} has a ready decode node for {{ $labels.model_name }}, so its requests fail."
          description: >-
            Describe the decode pods. Pending ones lack room or GPUs, and one that crashes says why in its last
            log line. If they are ready, the routers cannot find or call them: check Redis, the cluster token
            and the network policy.

      - alert: BatonNoRouter
        expr: |
          count by (cluster, baton_cluster) (count_over_time(baton_request_memory_ratio{baton_cluster!=""}[1h]))
            unless count by (cluster, baton_cluster) (baton_request_memory_ratio{baton_cluster!=""})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No router of {{ $labels.baton_cluster }} is being scraped, so its other alerts are blind."
          description: >-
            Describe the router pods, and check that Prometheus may reach them. This ends after an hour even
            if they stay away, since the release may have been removed.

      # During a change of model, each router excludes the other model's nodes, so this waits out a rollout.
      - alert: BatonNodeExcluded
        expr: max by (cluster, baton_cluster, baton_node, reason) (baton_node_excluded{baton_cluster!=""}) > 0
        for: 30m
        labels: {severity: warning, node: "{{ $labels.baton_node }}"}
        annotations:
          summary: "{{ $labels.baton_node }} gets no requests, as it differs from a router's model in its {{ $labels.reason }}."
          description: >-
            `baton status` and /cluster give the difference. Finish or roll back the change of model, or start the
            node again with the routers' model, revision and adapters.

      # Every router reports every node, so each node counts once.
      - alert: BatonKvTransfersFailing
        expr: |
          sum by (cluster, baton_cluster) (
            max by (cluster, baton_cluster, baton_node) (increase(baton_node_kv_fetch_failures_total{baton_cluster!=""}[5m]))
          ) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "KV transfers keep failing in {{ $labels.baton_cluster }}, so prompts are computed twice."
          description: >-
            Answers stay right, but come later. The decode nodes log each cause. Check the network between
            the pools, and the store's volume.

      - alert: BatonPreemptionStorm
        expr: max by (cluster, baton_cluster, baton_node) (rate(baton_node_preemptions_total{baton_cluster!=""}[5m])) > 0.5
        for: 10m
        labels: {severity: warning, node: "{{ $labels.baton_node }}"}
        annotations:
          summary: "{{ $labels.baton_node }} keeps preempting sequences for lack of KV blocks."
          description: >-
            Give the pool more memory or more nodes, or lower max-num-seqs so that fewer sequences share it.
            With swap-space or a store, a preempted sequence is not computed again.
