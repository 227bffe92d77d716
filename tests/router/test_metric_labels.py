from prometheus_client import CollectorRegistry, Counter, generate_latest

from router.metrics.series import WithPrefixedLabels


def test_cluster_and_node_are_repeated_under_names_that_collectors_leave_alone():
    registry = CollectorRegistry()
    Counter("baton_steps", "Steps.", ["cluster", "node"], registry=registry).labels("shop", "decode-0").inc()
    Counter("other", "It has neither label.", registry=registry).inc()
    lines = generate_latest(WithPrefixedLabels(registry.collect())).decode().splitlines()
    assert 'baton_steps_total{baton_cluster="shop",baton_node="decode-0",cluster="shop",node="decode-0"} 1.0' in lines
    assert "other_total 1.0" in lines
