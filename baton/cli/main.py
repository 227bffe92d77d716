"""The `baton` command. Each subcommand's flags come from its settings class."""

import dataclasses
import importlib
import importlib.metadata
import inspect
import os
import sys
import typing
from typing import Annotated, Any

import typer

from baton.bench.config import LatencySettings, RooflineSettings, ServeSettings, ThroughputSettings, TuneSettings
from baton.cli.sources import load_settings
from baton.config import ChatSettings, StatusSettings, UpSettings
from baton.launcher.processes import one_line_errors
from baton.simulation.config import SimulateSettings
from common_engine.config import NodeSettings
from common_engine.config.fields import Settings, choices_of, flag, takes_several
from common_engine.support.errors import StartupError
from router.autoscaler.config import PlannerSettings
from router.config import RouterSettings

# Each function is imported only when its command runs.
_COMMANDS: dict[str, tuple[type[Settings], str, str]] = {
    "up": (UpSettings, "baton.launcher.up:up", "Run a router, prefill nodes and decode nodes on this machine."),
    "router": (RouterSettings, "baton.launcher.processes:run_router", "Run a router, which serves the OpenAI API."),
    "prefill": (NodeSettings, "baton.launcher.processes:run_prefill", "Run a prefill node, which computes prompts."),
    "decode": (NodeSettings, "baton.launcher.processes:run_decode", "Run a decode node, which writes answers."),
    "planner": (
        PlannerSettings,
        "baton.launcher.processes:run_planner",
        "Size the pools on Kubernetes for their load.",
    ),
    "status": (StatusSettings, "baton.cli.status:status", "Show a cluster's nodes."),
    "chat": (ChatSettings, "baton.cli.chat:chat", "Chat with a running cluster."),
    "bench latency": (LatencySettings, "baton.bench.offline:latency", "Time one batch, in this process."),
    "bench throughput": (ThroughputSettings, "baton.bench.offline:throughput", "Time many requests, in this process."),
    "bench serve": (ServeSettings, "baton.bench.serve:run", "Load any OpenAI-compatible server."),
    "bench roofline": (RooflineSettings, "baton.bench.roofline:run", "Set steps against this machine's limits."),
    "bench tune": (TuneSettings, "baton.bench.tune:run", "Search the settings with the best goodput."),
    "simulate": (SimulateSettings, "baton.simulation.command:run", "Predict goodput and pool sizes for a load."),
}
KNOWN_SETTINGS = {field.name for kind, _, _ in _COMMANDS.values() for field in dataclasses.fields(kind)}


def main() -> None:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    app.add_typer(bench := typer.Typer(no_args_is_help=True), name="bench", help="Measure speed.")
    for name, (kind, target, summary) in _COMMANDS.items():
        (bench if name.startswith("bench ") else app).command(name.removeprefix("bench "), help=summary)(
            _command(kind, target)
        )
    app(_with_a_flag_for_each_adapter(sys.argv[1:]), prog_name="baton")


def _with_a_flag_for_each_adapter(words: list[str]) -> list[str]:
    """As in vLLM, --lora-modules takes several values in a row."""
    out: list[str] = []
    for word in words:
        is_further = out[-2:-1] == ["--lora-modules"] and "=" in word and not word.startswith("-")
        out += ["--lora-modules", word] if is_further else [word]
    return out


def _print_version(asked: bool) -> None:
    if asked:
        print(f"baton {importlib.metadata.version('baton')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Serves large language models from separate prefill and decode pools.

    Every flag can also come from a variable (--max-model-len is BATON_MAX_MODEL_LEN) or from a YAML file (--config).
    """


def _command(kind: type[Settings], target: str) -> Any:
    def run(config: str | None, model_argument: str | None = None, **flags: Any) -> None:
        with one_line_errors():
            if model_argument is not None:
                if flags["model"] not in (None, model_argument):
                    raise StartupError("The model is given twice. Drop the argument or --model.")
                flags["model"] = model_argument
            settings = load_settings(kind, flags, os.environ, config, KNOWN_SETTINGS)
            module, _, function = target.partition(":")
            getattr(importlib.import_module(module), function)(settings)

    fields = dataclasses.fields(kind)
    parameters = [_option(field) for field in fields]
    parameters.append(
        _parameter("config", str, typer.Option("--config", metavar="FILE", help="A YAML file of settings."))
    )
    if any(field.name == "model" for field in fields):
        parameters.append(
            _parameter("model_argument", str, typer.Argument(metavar="MODEL", help="The same as --model."))
        )
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _option(field: dataclasses.Field[Any]) -> inspect.Parameter:
    """Values stay text here, and are converted in one place for flags, variables and files."""
    name, text = flag(field.name), field.metadata["help"]
    if field.type is bool:
        names = f"{name}/--no-{name[2:]}"
        return _parameter(
            field.name, bool, typer.Option(names, help=f"{text} [default: {'on' if field.default else 'off'}]")
        )
    if takes_several(field):
        return _parameter(field.name, list[str], typer.Option(name, metavar="TEXT", help=text))
    options = typing.get_args(field.type) or (field.type,)
    metavar = "|".join(choices_of(field)) or ("TEXT" if str in options else "N")
    suffix = "" if field.default is None else f" [default: {field.default}]"
    return _parameter(field.name, str, typer.Option(name, metavar=metavar, help=text + suffix))


def _parameter(name: str, kind: type, info: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, info]
    )
