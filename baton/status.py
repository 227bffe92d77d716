"""`baton status`: a table of the nodes."""

import contextlib
import time
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from baton.client import RouterError, check, connect
from baton.config import StatusSettings
from common_engine.settings import format_size

_COLOURS = {"ready": "green", "starting": "yellow", "draining": "magenta"}
_FIGURES = ("running", "waiting", "blocks\nheld", "blocks\ntotal", "prompt\ntokens", "KV\nmoved", "fetch\nfails")


def status(settings: StatusSettings) -> None:
    if not settings.watch:
        Console().print(_table(_fetch(settings)))
        return
    with Live(auto_refresh=False) as live, contextlib.suppress(KeyboardInterrupt):
        while True:
            try:
                view: RenderableType = _table(_fetch(settings))
            except RouterError as error:
                view = Text(str(error), "red")
            live.update(view, refresh=True)
            if not live.console.is_terminal:
                live.console.print(view)
            time.sleep(1)


def _fetch(settings: StatusSettings) -> dict[str, Any]:
    with connect(settings) as client:
        response = client.get("/cluster", timeout=5)
        check(response)
    with contextlib.suppress(ValueError, TypeError):
        if "nodes" in (cluster := response.json()):
            return dict(cluster)
    raise RouterError(f"{settings.url} is not a Baton router. Check --url.")


def _table(cluster: dict[str, Any]) -> Table:
    columns = [Column("node", no_wrap=True), Column("state"), *(Column(name, justify="right") for name in _FIGURES)]
    held = [f"{node['id']} holds {', '.join(node['adapters'])}." for node in cluster["nodes"] if node["adapters"]]
    caption = Text("\n".join(held)) if cluster["nodes"] else "No node has joined yet."
    table = Table(
        *columns,
        title=Text(cluster["model"]),
        caption=caption,
        box=box.SIMPLE_HEAD,
        padding=(0, 0, 0, 1),
        show_edge=False,
    )
    for node in cluster["nodes"]:
        counts = (
            f"{node[key]:,}" for key in ("running", "waiting", "blocks_held", "blocks_total", "prompt_tokens_computed")
        )
        moved = format_size(node["kv_bytes_received"] + node["kv_bytes_sent"])
        state = Text(node["state"], _COLOURS.get(node["state"], ""))
        table.add_row(node["id"], state, *counts, moved, str(node["kv_fetch_failures"]))
    return table
