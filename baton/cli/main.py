"""The `baton` command. Each subcommand's flags are generated from the fields of its settings class."""

import os
import pkgutil
import sys
import typing
from typing import NamedTuple

import click

from baton.bench.config import LatencySettings, RooflineSettings, ServeSettings, ThroughputSettings, TuneSettings
from baton.cli.command_line import CommandLine
from baton.cli.model_specs import is_model_spec
from baton.cli.sources import load_settings
from baton.config import AggregatedSettings, ChatSettings, RunBatchSettings, StatusSettings, UpSettings
from baton.launcher.processes import one_line_errors
from baton.planning.config import PlanSettings
from baton.simulation.config import SimulateSettings
from baton.vllm_flags.translation import Problems, RawValue
from common_engine.config import NodeSettings
from common_engine.config.fields import SettingField, Settings, choices_of, fields_of, flag, is_list
from common_engine.support.errors import brief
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
    _Subcommand("serve", AggregatedSettings, "baton.cli.up:up", "Run one aggregated node and a router, like vLLM."),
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
KNOWN_SETTINGS = fields_of(*(each.settings_class for each in _SUBCOMMANDS + _BENCH_SUBCOMMANDS))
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
    baton.main(sys.argv[1:], prog_name="baton", max_content_width=120)


class _SettingsCommand(click.Command):
    """click only writes the help. The callback gets the arguments as they were typed."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--help" in args or "-h" in args:
            return super().parse_args(ctx, ["--help"])
        ctx.params["arguments"] = args
        return []


def _build_command(subcommand: _Subcommand) -> click.Command:
    def run(arguments: list[str]) -> None:
        with one_line_errors():
            settings = _read_settings(subcommand.settings_class, arguments)
            pkgutil.resolve_name(subcommand.entry_point)(settings)

    fields = fields_of(subcommand.settings_class)
    parameters: list[click.Parameter] = [_build_option(field) for field in fields.values()]
    parameters.append(click.Option(["--config"], metavar="FILE", help="A YAML file of settings."))
    description = subcommand.summary
    if "model" in fields:
        parameters.append(click.Argument(["model_argument"], required=False, metavar="[MODEL]"))
        description += "\n\nMODEL is the same as --model."
    if "models" in fields:
        parameters.append(click.Argument(["more_models"], nargs=-1, metavar="[MODEL...]"))
        description += " Several are the same as --models. It also takes vLLM's flags (docs/from-vllm.md)."
    return _SettingsCommand(subcommand.name, params=parameters, callback=run, help=description)


def _read_settings(settings_class: type[Settings], arguments: list[str]) -> Settings:
    problems = Problems()
    fields = fields_of(settings_class)
    # vLLM's users often name the model in the file.
    has_vllm_file = settings_class is AggregatedSettings and any(each.startswith("--config") for each in arguments)
    takes_model = "model" in fields and not has_vllm_file
    command_line = CommandLine(arguments, KNOWN_SETTINGS | fields, takes_model, problems)
    flags = command_line.flags
    models = command_line.positionals
    if "models" in fields and models and (len(models) > 1 or is_model_spec(models[0])):
        earlier = flags["models"].value if "models" in flags else []
        flags["models"] = RawValue([*earlier, *models], "--models")
    elif len(models) > ("model" in fields):
        problems.add(f"The argument {brief(models[-1])} belongs to no flag. See --help.")
    elif models and flags.setdefault("model", RawValue(models[0], "--model")).value != models[0]:
        problems.add("The model is given twice. Drop the argument or --model.")
    config_file = flags.pop("config").value if "config" in flags else None
    return load_settings(settings_class, flags, os.environ, config_file, KNOWN_SETTINGS, problems)


def _build_option(field: SettingField) -> click.Option:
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
