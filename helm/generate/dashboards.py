"""The chart's Grafana dashboards."""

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
# The share of requests that may miss, as in the alerts.
_BUDGET = 0.1
_DASHED = [
    DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [10, 10]}),
    DynamicConfigValue("color", {"mode": "fixed", "fixedColor": "red"}),
]


def series(name: str, labels: str = "") -> str:
    """A collector may replace the labels `cluster` and `node` with its own, so the queries use Baton's copies."""
    return f'baton_{name}{{baton_cluster="$cluster"{labels and ", " + labels}}}'


def rate(name: str, labels: str = "", by: str = "", window: str = "$__rate_interval") -> str:
    """Of all the routers together."""
    return f"sum by ({by}) (rate({series(name, labels)}[{window}]))"


def node_value(name: str, by: str = "role") -> str:
    """Every router reports every node, and each must count once."""
    return f"sum by ({by}) (max by (role, baton_node) ({series('node_' + name)}))"


def node_rate(name: str, by: str = "role") -> str:
    return f"sum by ({by}) (max by (role, baton_node, tier, le) (rate({series('node_' + name)}[$__rate_interval])))"


def percentiles(histogram: str, *ranks: int) -> dict[str, str]:
    return {f"p{rank}": f"histogram_quantile({rank / 100}, {rate(histogram + '_bucket', by='le')})" for rank in ranks}


def share(outcomes: str, window: str = "$__rate_interval") -> str:
    return f"{rate('slo_requests_total', outcomes, window=window)} / {rate('slo_requests_total', window=window)}"


def _filled(panel: Panel, title: str, unit: str, queries: dict[str, str], description: str) -> Panel:
    for letter, (legend, expression) in zip("ABCDEFGH", queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().expr(expression).legend_format(legend).ref_id(letter))
    return panel.title(title).unit(unit).description(description).datasource(_SOURCE)


def graph(title: str, unit: str, queries: dict[str, str], description: str = "") -> Panel:
    panel = timeseries.Panel().span(8).height(8).min(0).override_by_regexp("/^(limit|.* saturates at)$/", _DASHED)
    return _filled(panel, title, unit, queries, description)


def figure(title: str, unit: str, query: str, description: str = "", red_below: float | None = None) -> Panel:
    steps = [Threshold(color="blue")] if red_below is None else [Threshold(color="red"), Threshold(red_below, "green")]
    panel = (
        stat.Panel()
        .span(6)
        .height(5)
        .thresholds(dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps))
    )
    return _filled(panel, title, unit, {title: query}, description)


def against_limit(title: str, histogram: str, limit: str) -> Panel:
    line = "max(" + series("slo_seconds", f'limit="{limit}"') + ")"
    return graph(title, "s", percentiles(histogram, 50, 90, 99) | {"limit": line}, "The limit shows if an SLO is set.")


def slo_panels() -> Iterator[Panel]:
    met = 'outcome="met"'
    missed = 'outcome!="met"'
    yield figure("Goodput", "reqps", rate("slo_requests_total", met), "Requests that met their SLO.")
    yield figure("Attainment", "percentunit", share(met), "Of all requests, shed ones included.", 1 - _BUDGET)
    yield figure("Goodput in tokens a second", "short", rate("goodput_tokens_total"))
    ready = series("nodes", 'role="decode", state="ready"')
    yield figure("Ready decode nodes", "short", f"max({ready})", red_below=1)
    yield graph("Requests by outcome", "reqps", {"{{outcome}}": rate("slo_requests_total", by="outcome")})
    yield against_limit("Time to the first token", "time_to_first_token_seconds", "ttft")
    yield against_limit("Time per output token", "time_per_output_token_seconds", "tpot")
    burn = {window: f"{share(missed, window)} / {_BUDGET}" for window in ("5m", "1h", "1d")} | {"limit": "vector(1)"}
    yield graph("Error-budget burn", "short", burn, f"At 1, just the allowed {_BUDGET:.0%} of requests miss.")
    yield graph("Sheds", "reqps", {"{{reason}}": rate("sheds_total", by="reason")})
    yield graph("Failovers", "ops", {"{{cause}}": rate("failovers_total", by="cause")}, "Streams that changed nodes.")
    yield graph("Gap between tokens", "s", percentiles("inter_token_latency_seconds", 50, 99))
    yield graph("Error of the predicted TTFT", "percentunit", percentiles("ttft_prediction_error_ratio", 50, 90))
    yield graph("Routers' event-loop lag", "s", percentiles("event_loop_lag_seconds", 99), "If high, add routers.")


def pool_panels() -> Iterator[Panel]:
    yield graph("Nodes", "short", {"{{role}} {{state}}": f"max by (role, state) ({series('nodes')})"})
    # The zero gives the panel a line while no node is excluded.
    excluded = {
        "{{baton_node}}: {{reason}}": f"max by (baton_node, reason) ({series('node_excluded')}) or on () vector(0)"
    }
    yield graph("Excluded nodes", "short", excluded, "Their model is not that of a router, so it sends them nothing.")
    yield graph("Queues", "short", {"{{role}} " + name: node_value(name) for name in ("running", "waiting")})
    yield graph("Queue time", "s", percentiles("request_queue_time_seconds", 50, 90, 99))
    total = node_value("blocks_total")
    use = {"{{role}} " + kind: f"{node_value('blocks_' + kind)} / {total}" for kind in ("held", "cached")}
    yield graph("KV use", "percentunit", use, "Cached blocks are given up when room is needed.")
    hits = {"{{role}} from {{tier}}": node_rate("cache_hit_blocks_total", "role, tier")}
    yield graph("Cache hits by tier", "ops", hits, "Blocks that a node did not have to compute.")
    cached = f"{rate('cached_prompt_tokens_total')} / {rate('prompt_tokens_total')}"
    yield graph("Prompt tokens that no node computed", "percentunit", {"share": cached})
    yield graph(
        "KV transfers", "Bps", {"{{role}} " + way: node_rate(f"kv_bytes_{way}_total") for way in ("sent", "received")}
    )
    yield graph("Time that transfers add", "s", percentiles("kv_transfer_seconds", 50, 99))
    faults = {
        "{{role}} " + name.replace("_", " "): node_rate(name + "_total")
        for name in ("kv_fetch_failures", "preemptions")
    }
    yield graph("Failed transfers and preemptions", "ops", faults)
    yield graph("Placements", "reqps", {"{{plan}}": rate("placements_total", by="plan")})
    sizes = {
        "{{role}}": f"{node_rate('step_tokens_total')} / {node_rate('step_seconds_count')}",
        "{{role}} saturates at": f"avg by (role) ({series('node_saturation_tokens')})",
    }
    yield graph(
        "Tokens per step", "short", sizes, "Below saturation, more tokens in a step cost a node almost nothing."
    )
    tried, accepted = (node_rate(f"{name}_total", "baton_node") for name in ("draft_tokens", "draft_tokens_accepted"))
    shares = {"{{baton_node}}": f"{accepted} / clamp_min({tried}, 1e-9)"}
    yield graph(
        "Draft acceptance", "percentunit", shares, "Of the drafts that were tried. It is 0 while there are none."
    )
    yield graph("Time spent in steps", "percentunit", {"{{baton_node}}": node_rate("step_seconds_sum", "baton_node")})


def _board(name: str, title: str, panels: Iterator[Panel]) -> str:
    clusters = dashboard.QueryVariable("cluster").datasource(_SOURCE).query("label_values(baton_nodes, baton_cluster)")
    board = (
        dashboard.Dashboard(title)
        .uid(f"baton-{name}")
        .tags(["baton"])
        .refresh("30s")
        .time("now-1h", "now")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        .with_variable(clusters.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED))
    )
    for number, panel in enumerate(panels, 1):
        board.with_panel(panel.id(number))
    return str(JSONEncoder(sort_keys=True, indent=1).encode(board.build())) + "\n"


def files() -> dict[Path, str]:
    boards = (("slo", "Baton: SLO", slo_panels()), ("pools", "Baton: pools", pool_panels()))
    return {Path(f"helm/baton/dashboards/{board[0]}.json"): _board(*board) for board in boards}
