"""The `baton` command. Each subcommand's flags are generated from the fields of its settings class."""

import dataclasses
import os
import pkgutil
import sys
import typing
from typing import Any, NamedTuple

import click
from click.core import ParameterSource

from baton.bench.config import LatencySettings, RooflineSettings, ServeSettings, ThroughputSettings, TuneSettings
from baton.cli.model_specs import is_model_spec
from baton.cli.sources import load_settings
from baton.config import ChatSettings, RunBatchSettings, StatusSettings, UpSettings
from baton.launcher.processes import one_line_errors
from baton.planning.config import PlanSettings
from baton.simulation.config import SimulateSettings
from common_engine.config import NodeSettings
from common_engine.config.fields import SettingField, Settings, choices_of, flag, is_list
from common_engine.support.errors import StartupError
from router.autoscaler.config import PlannerSettings
from router.config import RouterSettings


class _Subcommand(NamedTuple):
    name: str
    settings_class: type[Settings]
    # This is `module:function`. It is imported only when the subcommand runs, which keeps torch out of `--help`.
    entry_point: str
    summary: str


_SUBCOMMANDS = (
    _Subcommand("up", UpSettings, "baton.cli.up:up", "Run a router and its nodes on this machine."),
    _Subcommand("router", RouterSettings, "baton.launcher.routers:run_routers", "Run a router for the OpenAI API."),
    _Subcommand("encode", NodeSettings, "baton.launcher.processes:run_encode", "Run an encode node, for images."),
    _Subcommand("prefill", NodeSettings, "baton.launcher.processes:run_prefill", "Run a prefill node."),
    _Subcommand("decode", NodeSettings, "baton.launcher.processes:run_decode", "Run a decode node."),
    _Subcommand(
        "planner", PlannerSettings, "baton.launcher.processes:run_planner", "Autoscale running pools on Kubernetes."
    ),
    _Subcommand("status", StatusSettings, "baton.cli.status:status", "Show a cluster's nodes."),
    _Subcommand("chat", ChatSettings, "baton.cli.chat:chat", "Chat with a running cluster."),
    _Subcommand("run-batch", RunBatchSettings, "baton.run_batch:run_batch", "Run a file of requests, with no server."),
    _Subcommand("simulate", SimulateSettings, "baton.simulation.command:run", "Predict goodput and pool sizes."),
    _Subcommand("plan", PlanSettings, "baton.planning.command:run", "Choose GPUs and pools before you deploy."),
)
_BENCH_SUBCOMMANDS = (
    _Subcommand("latency", LatencySettings, "baton.bench.offline:latency", "Measure the latency of one batch."),
    _Subcommand("throughput", ThroughputSettings, "baton.bench.offline:throughput", "Measure offline throughput."),
    _Subcommand("serve", ServeSettings, "baton.bench.serve:run", "Load-test any OpenAI-compatible server."),
    _Subcommand("roofline", RooflineSettings, "baton.bench.roofline:run", "Compare steps with the hardware's limits."),
    _Subcommand("tune", TuneSettings, "baton.bench.tune:run", "Search for the settings with the best goodput."),
)
KNOWN_SETTINGS = {
    field.name for each in _SUBCOMMANDS + _BENCH_SUBCOMMANDS for field in dataclasses.fields(each.settings_class)
}
_HELP = """Serves large language models from separate prefill and decode pools.

Every flag can also come from a variable (--max-model-len is BATON_MAX_MODEL_LEN) or from a YAML file (--config).
"""


class _OrderedGroup(click.Group):
    """Lists subcommands in the order in which they were added, so that `up` comes first."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def main() -> None:
    baton = _OrderedGroup("baton", [_build_command(each) for each in _SUBCOMMANDS], help=_HELP)
    bench = _OrderedGroup("bench", [_build_command(each) for each in _BENCH_SUBCOMMANDS], help="Run a benchmark.")
    baton.add_command(bench)
    click.version_option(package_name="baton", message="baton %(version)s")(baton)
    baton.main(_repeat_lora_modules_flag(sys.argv[1:]), prog_name="baton", max_content_width=120)


def _repeat_lora_modules_flag(arguments: list[str]) -> list[str]:
    """Accepts vLLM's `--lora-modules a=x b=y`, although click needs the flag before each value."""
    expanded: list[str] = []
    for argument in arguments:
        follows_adapter = expanded[-2:-1] == ["--lora-modules"]
        if follows_adapter and "=" in argument and not argument.startswith("-"):
            expanded.append("--lora-modules")
        expanded.append(argument)
    return expanded


def _build_command(subcommand: _Subcommand) -> click.Command:
    def run(
        config: str | None, model_argument: str | None = None, more_models: tuple[str, ...] = (), **options: Any
    ) -> None:
        with one_line_errors():
            if (
                subcommand.settings_class is UpSettings
                and model_argument
                and (more_models or is_model_spec(model_argument))
            ):
                flags = _typed_flags(options, None)
                flags["models"] = [*flags.get("models", ()), model_argument, *more_models]
            else:
                flags = _typed_flags(options, model_argument)
            settings = load_settings(subcommand.settings_class, flags, os.environ, config, KNOWN_SETTINGS)
            pkgutil.resolve_name(subcommand.entry_point)(settings)

    fields = dataclasses.fields(subcommand.settings_class)
    parameters: list[click.Parameter] = [_build_option(field) for field in fields]
    parameters.append(click.Option(["--config"], metavar="FILE", help="A YAML file of settings."))
    description = subcommand.summary
    if any(field.name == "model" for field in fields):
        parameters.append(click.Argument(["model_argument"], required=False, metavar="[MODEL]"))
        description += "\n\nMODEL is the same as --model."
    if subcommand.settings_class is UpSettings:
        parameters.append(click.Argument(["more_models"], nargs=-1, metavar="[MODEL...]"))
        description += " Several are the same as --models."
    return click.Command(subcommand.name, params=parameters, callback=run, help=description)


def _build_option(field: SettingField) -> click.Option:
    """Values stay text here, so that pydantic parses flags, variables and the file's values in the same way."""
    name = flag(field.name)
    help_text = field.metadata["help"]
    if field.type is bool:
        both_names = f"{name}/--no-{name.removeprefix('--')}"
        return click.Option([both_names], show_default="on" if field.default else "off", help=help_text)
    if field.type == bool | None:
        return click.Option([f"{name}/--no-{name.removeprefix('--')}"], default=None, help=help_text)
    if is_list(field):
        return click.Option([name], multiple=True, help=help_text)
    if choices_of(field):
        metavar = "|".join(choices_of(field))
    elif field.type is str or str in typing.get_args(field.type):
        metavar = "TEXT"
    else:
        metavar = "N"
    names = [name, field.metadata["short"]] if field.metadata["short"] else [name]
    return click.Option(names, type=str, metavar=metavar, default=field.default, show_default=True, help=help_text)


def _typed_flags(options: dict[str, Any], model_argument: str | None) -> dict[str, Any]:
    """Returns only the options that are on the command line, because a default must not override the other sources."""
    context = click.get_current_context()
    flags = {}
    for name, value in options.items():
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            flags[name] = list(value) if isinstance(value, tuple) else value
    if model_argument is not None:
        if flags.get("model", model_argument) != model_argument:
            raise StartupError("The model is given twice. Drop the argument or --model.")
        flags["model"] = model_argument
    return flags
