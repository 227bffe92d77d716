# In each case, cluster `bad` must fire, and cluster `good`, which comes near, must not.
# The series look as they do after a collector has replaced the labels `cluster` and `node` with its own.
rule_files: [../../helm/baton/rules/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'baton_slo_requests_total{cluster="eu", baton_cluster="bad", outcome="met"}', values: 0+60x200}
      - {series: 'baton_slo_requests_total{cluster="eu", baton_cluster="bad", outcome="shed"}', values: 0+40x70 2800x130}
      - {series: 'baton_slo_requests_total{cluster="eu", baton_cluster="good", outcome="met"}', values: 0+92x200}
      - {series: 'baton_slo_requests_total{cluster="eu", baton_cluster="good", outcome="missed"}', values: 0+8x200}
    promql_expr_test:
      - expr: count by (alertname, baton_cluster) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="BatonErrorBudgetBurn", baton_cluster="bad"}', value: 1}
          - {labels: '{alertname="BatonErrorBudgetSlowBurn", baton_cluster="bad"}', value: 1}
      # The fast-burn alert resolves soon after its cause has ended.
      - expr: count by (alertname, baton_cluster) (ALERTS{alertstate="firing"})
        eval_time: 76m
        exp_samples:
          - {labels: '{alertname="BatonErrorBudgetSlowBurn", baton_cluster="bad"}', value: 1}
      - {expr: ALERTS, eval_time: 190m, exp_samples: []}

  - interval: 1m
    input_series:
      - {series: 'baton_nodes{cluster="eu", baton_cluster="bad", role="decode", state="ready"}', values: 1 1 0 0 0}
      - {series: 'baton_nodes{cluster="eu", baton_cluster="bad", role="prefill", state="ready"}', values: 1x4}
      - {series: 'baton_nodes{cluster="eu", baton_cluster="good", role="decode", state="ready", pod="new"}', values: 0x4}
      - {series: 'baton_nodes{cluster="eu", baton_cluster="good", role="decode", state="ready", pod="old"}', values: 1x4}
    promql_expr_test:
      - expr: count by (alertname, baton_cluster) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="BatonNoReadyDecodeNode", baton_cluster="bad"}', value: 1}

  - interval: 1m
    input_series:
      - {series: 'baton_request_memory_ratio{cluster="eu", baton_cluster="bad"}', values: 1 1 stale}
      - {series: 'baton_request_memory_ratio{cluster="eu", baton_cluster="good", pod="old"}', values: 1 1 stale}
      - {series: 'baton_request_memory_ratio{cluster="eu", baton_cluster="good", pod="new"}', values: _ _ _ 1x9}
    promql_expr_test:
      - expr: count by (alertname, baton_cluster) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="BatonNoRouter", baton_cluster="bad"}', value: 1}

  # Two routers report the same node in `good`.
  - interval: 1m
    input_series:
      - {series: 'baton_node_kv_fetch_failures_total{cluster="eu", baton_cluster="bad", baton_node="a", node="vm1"}', values: 0+2x20}
      - {series: 'baton_node_kv_fetch_failures_total{cluster="eu", baton_cluster="good", baton_node="a", node="vm1"}', values: 0+0.8x20}
      - {series: 'baton_node_kv_fetch_failures_total{cluster="eu", baton_cluster="good", baton_node="a", node="vm2"}', values: 0+0.8x20}
      - {series: 'baton_node_preemptions_total{cluster="eu", baton_cluster="bad", baton_node="a", node="vm1"}', values: 0+60x20}
      - {series: 'baton_node_preemptions_total{cluster="eu", baton_cluster="good", baton_node="a", node="vm1"}', values: 0+20x20}
      - {series: 'baton_node_preemptions_total{cluster="eu", baton_cluster="good", baton_node="a", node="vm2"}', values: 0+20x20}
    promql_expr_test:
      - expr: count by (alertname, baton_cluster) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BatonKvTransfersFailing", baton_cluster="bad"}', value: 1}
          - {labels: '{alertname="BatonPreemptionStorm", baton_cluster="bad"}', value: 1}

  # In `good`, a rollout ends in time.
  - interval: 1m
    input_series:
      - {series: 'baton_node_excluded{cluster="eu", baton_cluster="bad", baton_node="a", reason="weights"}', values: 1x40}
      - {series: 'baton_node_excluded{cluster="eu", baton_cluster="good", baton_node="a", reason="weights"}', values: 1x25 stale}
    promql_expr_test:
      - expr: count by (alertname, baton_cluster, node) (ALERTS{alertstate="firing"})
        eval_time: 31m
        exp_samples:
          - {labels: '{alertname="BatonNodeExcluded", baton_cluster="bad", node="a"}', value: 1}
