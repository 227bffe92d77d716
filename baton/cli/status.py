"""`baton status`: a table of the nodes."""

import contextlib
import time
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from baton.cli.client import RouterError, check, connect
from baton.config import StatusSettings
from common_engine.support.sizes import format_size

_COLOURS = {"ready": "green", "starting": "yellow", "draining": "magenta", "excluded": "red"}
_STAT_HEADERS = ("running", "waiting", "blocks\nheld", "blocks\ntotal", "prompt\ntokens", "KV\nmoved", "fetch\nfails")
_MIN_ID_WIDTH = 12


def status(settings: StatusSettings) -> None:
    if not settings.watch:
        console = Console()
        console.print(_render(_fetch(settings), console.width))
        return
    with Live(auto_refresh=False) as live, contextlib.suppress(KeyboardInterrupt):
        while True:
            try:
                view: RenderableType = _render(_fetch(settings), live.console.width)
            except RouterError as error:
                view = Text(str(error), style="red")
            live.update(view, refresh=True)
            if not live.console.is_terminal:
                live.console.print(view)
            time.sleep(1)


def _fetch(settings: StatusSettings) -> dict[str, Any]:
    with connect(settings) as client:
        response = client.get("/cluster", timeout=5)
        check(response)
    with contextlib.suppress(ValueError, TypeError):
        cluster = response.json()
        if "nodes" in cluster:
            return dict(cluster)
    raise RouterError(f"{settings.url} is not a Baton router. Check --url.")


def _render(cluster: dict[str, Any], width: int) -> RenderableType:
    models = cluster.get("models", ())
    if len(models) < 2:
        return _render_model(cluster["model"] or "No model yet", cluster["nodes"], width)
    views = []
    for model in models:
        name, version = model["name"], model["version"]
        nodes = [node for node in cluster["nodes"] if (node["model_name"], node["model_version"]) == (name, version)]
        title = f"{name}@{version}, with {model['share']:.0%} of new conversations" if version else name
        views += [_render_model(title, nodes, width), Text()]
    return Group(*views[:-1])


def _render_model(title: str, nodes: list[dict[str, Any]], width: int) -> RenderableType:
    """Returns the table, followed by the exclusions, the adapters, and the roles that can change."""
    notes = [] if nodes else ["No node has joined yet."]
    for node in nodes:
        if node["state"] == "excluded":
            notes.append(f"{node['id']} is excluded, as {node['reason']}.")
        elif node["adapters"]:
            notes.append(f"{node['id']} holds {', '.join(node['adapters'])}.")
    for role in ("prefill", "decode"):
        if ids := [node["id"] for node in nodes if node.get("has_auto_role") and node["role"] == role]:
            notes.append(f"In the {role} pool for now: {', '.join(ids)}.")
    return Group(Text(title, style="italic"), _table(nodes, width), *map(Text, notes))


def _table(nodes: list[dict[str, Any]], width: int) -> Table:
    """Each node takes one line. If the terminal is too narrow for that, the ids are shortened."""
    rows = [[node["state"], *_stats(node)] for node in nodes]
    headers = ("state", *_STAT_HEADERS)
    widths = []
    for index, header in enumerate(headers):
        lines = header.split() + [row[index] for row in rows]
        widths.append(max(map(len, lines)))
    id_width = max(width - sum(widths) - len(widths), _MIN_ID_WIDTH)
    stat_columns = [Column(header, justify="right", no_wrap=True) for header in _STAT_HEADERS]
    name_columns = [Column(header, no_wrap=True) for header in ("node", "state")]
    table = Table(*name_columns, *stat_columns, box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for node, (state, *cells) in zip(nodes, rows, strict=True):
        table.add_row(Text(_shorten(node["id"], id_width)), Text(state, style=_COLOURS.get(state, "")), *cells)
    return table


def _stats(node: dict[str, Any]) -> list[str]:
    keys = ("running", "waiting", "blocks_held", "blocks_total", "prompt_tokens_computed")
    moved = format_size(node["kv_bytes_received"] + node["kv_bytes_sent"])
    return [*(_format_count(node[key]) for key in keys), moved, _format_count(node["kv_fetch_failures"])]


def _format_count(count: int) -> str:
    """Formats a count in at most seven characters."""
    for unit, suffix in ((10**12, "T"), (10**9, "G"), (10**6, "M")):
        if count >= unit:
            return f"{count / unit:.1f}{suffix}"
    return f"{count:,}"


def _shorten(node_id: str, width: int) -> str:
    """Keeps both ends, as the names of a release's pods differ in their last characters."""
    if len(node_id) <= width:
        return node_id
    head = (width - 1) // 2
    tail = width - 1 - head
    return f"{node_id[:head]}~{node_id[-tail:]}"
