"""Builds the chart's Grafana dashboards."""

from collections.abc import Iterator
from pathlib import Path

from grafana_foundation_sdk.builders import dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DataSourceRef,
    DynamicConfigValue,
    Threshold,
    ThresholdsMode,
    VariableRefresh,
)

Panel = stat.Panel | timeseries.Panel

_SOURCE = DataSourceRef(type_val="prometheus", uid="$datasource")
# This fraction of requests may miss the SLO. The alerts use the same error budget.
_ERROR_BUDGET = 0.1
# These series belong to no model.
_ROUTER_SERIES = ("event_loop_lag_seconds",)
_BY_VERSION = "model_name, model_version"
_VERSION_LEGEND = "{{model_name}} {{model_version}}"
_DASHED = [
    DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [10, 10]}),
    DynamicConfigValue("color", {"mode": "fixed", "fixedColor": "red"}),
]


def series(name: str, labels: str = "") -> str:
    """A collector may replace the labels `cluster` and `node` with its own, so the queries use Baton's copies."""
    selectors = ['baton_cluster="$cluster"', "" if name.startswith(_ROUTER_SERIES) else 'model_name=~"$model"', labels]
    return f"baton_{name}{{{', '.join(filter(None, selectors))}}}"


def rate(name: str, labels: str = "", by: str = "", window: str = "$__rate_interval") -> str:
    """Sums the rate over all routers."""
    return f"sum by ({by}) (rate({series(name, labels)}[{window}]))"


def node_value(name: str, by: str = "role") -> str:
    """Every router reports every node, and each must count once."""
    return f"sum by ({by}) (max by (role, baton_node) ({series('node_' + name)}))"


def node_rate(name: str, by: str = "role") -> str:
    return f"sum by ({by}) (max by (role, baton_node, tier, le) (rate({series('node_' + name)}[$__rate_interval])))"


def percentiles(histogram: str, *ranks: int) -> dict[str, str]:
    return {f"p{rank}": f"histogram_quantile({rank / 100}, {rate(histogram + '_bucket', by='le')})" for rank in ranks}


def fraction_of_requests(outcomes: str, window: str = "$__rate_interval") -> str:
    return f"{rate('slo_requests_total', outcomes, window=window)} / {rate('slo_requests_total', window=window)}"


def _with_queries(panel: Panel, title: str, unit: str, queries: dict[str, str], description: str) -> Panel:
    for letter, (legend, expression) in zip("ABCDEFGH", queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().expr(expression).legend_format(legend).ref_id(letter))
    return panel.title(title).unit(unit).description(description).datasource(_SOURCE)


def graph(title: str, unit: str, queries: dict[str, str], description: str = "") -> Panel:
    panel = timeseries.Panel().span(8).height(8).min(0).override_by_regexp("/^(limit|.* saturates at)$/", _DASHED)
    return _with_queries(panel, title, unit, queries, description)


def stat_panel(title: str, unit: str, query: str, description: str = "", red_below: float | None = None) -> Panel:
    steps = [Threshold(color="blue")] if red_below is None else [Threshold(color="red"), Threshold(red_below, "green")]
    panel = (
        stat.Panel()
        .span(6)
        .height(5)
        .thresholds(dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps))
    )
    return _with_queries(panel, title, unit, {title: query}, description)


def latency_graph(title: str, histogram: str, limit: str) -> Panel:
    line = "max(" + series("slo_seconds", f'limit="{limit}"') + ")"
    return graph(title, "s", percentiles(histogram, 50, 90, 99) | {"limit": line}, "The limit shows if an SLO is set.")


def slo_panels() -> Iterator[Panel]:
    met = 'outcome="met"'
    missed = 'outcome!="met"'
    yield stat_panel("Goodput", "reqps", rate("slo_requests_total", met), "Requests that met their SLO.")
    yield stat_panel(
        "Attainment",
        "percentunit",
        fraction_of_requests(met),
        "The fraction of all requests, shed ones included, that met the SLO.",
        1 - _ERROR_BUDGET,
    )
    yield stat_panel("Goodput in tokens a second", "short", rate("goodput_tokens_total"))
    ready = series("nodes", 'role="decode", state="ready"')
    yield stat_panel("Ready decode nodes", "short", f"sum(max by ({_BY_VERSION}) ({ready}))", red_below=1)
    yield graph("Requests by outcome", "reqps", {"{{outcome}}": rate("slo_requests_total", by="outcome")})
    yield latency_graph("Time to first token", "time_to_first_token_seconds", "ttft")
    yield latency_graph("Time per output token", "time_per_output_token_seconds", "tpot")
    burn = {window: f"{fraction_of_requests(missed, window)} / {_ERROR_BUDGET}" for window in ("5m", "1h", "1d")} | {
        "limit": "vector(1)"
    }
    yield graph("Error-budget burn", "short", burn, f"At 1, just the allowed {_ERROR_BUDGET:.0%} of requests miss.")
    yield graph("Sheds", "reqps", {"{{reason}}": rate("sheds_total", by="reason")})
    yield graph("Failovers", "ops", {"{{cause}}": rate("failovers_total", by="cause")}, "Streams that changed nodes.")
    yield graph("Inter-token latency", "s", percentiles("inter_token_latency_seconds", 50, 99))
    yield graph("Error of the predicted TTFT", "percentunit", percentiles("ttft_prediction_error_ratio", 50, 90))
    yield graph("Routers' event-loop lag", "s", percentiles("event_loop_lag_seconds", 99), "If high, add routers.")
    yield from version_panels()


def version_panels() -> Iterator[Panel]:
    """Each version of each model has a line, so that a canary can be set beside the version that it may replace."""
    requests = rate("slo_requests_total", by=_BY_VERSION)
    yield graph("Requests by version", "reqps", {_VERSION_LEGEND: requests})
    for title, outcome in (("Attainment", "met"), ("Failures", "failed")):
        matching = rate("slo_requests_total", f'outcome="{outcome}"', by=_BY_VERSION)
        yield graph(f"{title} by version", "percentunit", {_VERSION_LEGEND: f"{matching} / {requests}"})
    for title, histogram in (("TTFT", "time_to_first_token_seconds"), ("TPOT", "time_per_output_token_seconds")):
        buckets = rate(f"{histogram}_bucket", by=f"{_BY_VERSION}, le")
        yield graph(f"{title} by version, p90", "s", {_VERSION_LEGEND: f"histogram_quantile(0.9, {buckets})"})
    output_length = f"{rate('generation_tokens_total', by=_BY_VERSION)} / {requests}"
    yield graph("Output tokens per request by version", "short", {_VERSION_LEGEND: output_length})


def pool_panels() -> Iterator[Panel]:
    yield graph(
        "Nodes",
        "short",
        {"{{role}} {{state}}": f"sum by (role, state) (max by ({_BY_VERSION}, role, state) ({series('nodes')}))"},
    )
    # The zero gives the panel a line while no node is excluded.
    excluded = {
        "{{baton_node}}: {{reason}}": f"max by (baton_node, reason) ({series('node_excluded')}) or on () vector(0)"
    }
    yield graph(
        "Excluded nodes", "short", excluded, "A router sends no requests to a node whose model differs from its own."
    )
    yield graph("Queues", "short", {"{{role}} " + name: node_value(name) for name in ("running", "waiting")})
    yield graph("Queue time", "s", percentiles("request_queue_time_seconds", 50, 90, 99))
    total = node_value("blocks_total")
    use = {"{{role}} " + kind: f"{node_value('blocks_' + kind)} / {total}" for kind in ("held", "cached")}
    yield graph("KV cache usage", "percentunit", use, "Cached blocks are evicted when room is needed.")
    hits = {"{{role}} from {{tier}}": node_rate("cache_hit_blocks_total", "role, tier")}
    yield graph("Cache hits by tier", "ops", hits, "Blocks that a node did not have to compute.")
    cached = f"{rate('cached_prompt_tokens_total')} / {rate('prompt_tokens_total')}"
    yield graph("Prompt tokens that no node computed", "percentunit", {"share": cached})
    yield graph(
        "KV transfers", "Bps", {"{{role}} " + way: node_rate(f"kv_bytes_{way}_total") for way in ("sent", "received")}
    )
    yield graph("Time that transfers add", "s", percentiles("kv_transfer_seconds", 50, 99))
    failures = {
        "{{role}} " + name.replace("_", " "): node_rate(name + "_total")
        for name in ("kv_fetch_failures", "preemptions")
    }
    yield graph("Failed transfers and preemptions", "ops", failures)
    yield graph("Placements", "reqps", {"{{plan}}": rate("placements_total", by="plan")})
    sizes = {
        "{{role}}": f"{node_rate('step_tokens_total')} / {node_rate('step_seconds_count')}",
        "{{role}} saturates at": f"avg by (role) ({series('node_saturation_tokens')})",
    }
    yield graph(
        "Tokens per step", "short", sizes, "Below saturation, more tokens in a step cost a node almost nothing."
    )
    proposed = node_rate("draft_tokens_total", by="baton_node")
    accepted = node_rate("draft_tokens_accepted_total", by="baton_node")
    acceptance = {"{{baton_node}}": f"{accepted} / clamp_min({proposed}, 1e-9)"}
    yield graph(
        "Draft acceptance",
        "percentunit",
        acceptance,
        "The fraction of draft tokens accepted, or 0 while there are none.",
    )
    yield graph("Time spent in steps", "percentunit", {"{{baton_node}}": node_rate("step_seconds_sum", "baton_node")})
    # The zeros give these panels a line while no node has expert parallelism.
    imbalance = {"{{baton_node}}": f"max by (baton_node) ({series('node_expert_imbalance')}) or on () vector(0)"}
    yield graph("Expert imbalance", "short", imbalance, "The busiest expert-parallel worker's load over the mean.")
    yield graph("Experts moved", "ops", {"{{role}}": f"{node_rate('experts_moved_total')} or on () vector(0)"})


def _dashboard(name: str, title: str, panels: Iterator[Panel]) -> str:
    clusters = dashboard.QueryVariable("cluster").datasource(_SOURCE).query("label_values(baton_nodes, baton_cluster)")
    models = (
        dashboard.QueryVariable("model")
        .datasource(_SOURCE)
        .query('label_values(baton_nodes{baton_cluster="$cluster"}, model_name)')
        .multi(True)
        .include_all(True)
        .all_value(".*")
    )
    board = (
        dashboard.Dashboard(title)
        .uid(f"baton-{name}")
        .tags(["baton"])
        .refresh("30s")
        .time("now-1h", "now")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        .with_variable(clusters.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED))
        .with_variable(models.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED))
    )
    for number, panel in enumerate(panels, 1):
        board.with_panel(panel.id(number))
    return str(JSONEncoder(sort_keys=True, indent=1).encode(board.build())) + "\n"


def files() -> dict[Path, str]:
    folder = Path("helm/baton/dashboards")
    return {
        folder / "slo.json": _dashboard("slo", "Baton: SLO", slo_panels()),
        folder / "pools.json": _dashboard("pools", "Baton: pools", pool_panels()),
    }
