"""The settings of `baton up` and of the client commands, and those that all commands with a report share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from common_engine.config import EngineSettings, InputSettings, LogSettings, RoleSettings, TransferSettings
from common_engine.config.fields import Settings, flag, setting
from common_engine.support.errors import StartupError
from router.config import ApiKeySettings, RouterSettings


@dataclass(frozen=True, kw_only=True)
class UpSettings(RoleSettings, TransferSettings, EngineSettings, RouterSettings):
    models: list[str] | None = setting(
        None,
        "Several models, each as MODEL, NAME=MODEL, NAME@VERSION=MODEL, or a .yaml file of its own settings. "
        "Repeat the flag, or give them as arguments.",
    )
    encode: int = setting(
        0,
        "The number of encode nodes. With 0, the node that computes a prompt encodes its images.",
        minimum=0,
        maximum=256,
    )
    prefill: int | None = setting(
        None,
        "The number of prefill nodes. With 0, the decode nodes run prefill too. "
        "The default is 1, or 0 for a pooling model or if it would have to share a GPU.",
        minimum=0,
        maximum=256,
    )
    decode: int = setting(1, "The number of decode nodes.", minimum=1, maximum=256)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.placement == "remote" and self.prefill == 0:
            raise StartupError("--placement remote needs a prefill node. Raise --prefill, or drop --placement.")
        for name in self.served_model_name or ():
            if name in self.lora_sources:
                raise StartupError(
                    f"--lora-modules has the name {name!r}, which --served-model-name has too. Change one."
                )

    @property
    def num_prefill_nodes(self) -> int:
        return 1 if self.prefill is None else self.prefill

    @property
    def num_engine_nodes(self) -> int:
        return self.num_prefill_nodes + self.decode

    @property
    def num_nodes(self) -> int:
        return self.encode + self.num_engine_nodes

    @property
    def is_unsharded_on_cpu(self) -> bool:
        """Whether each node is one CPU process. `--device auto` must already have been resolved."""
        return self.device == "cpu" and self.world_size_across_dp == 1


@dataclass(frozen=True, kw_only=True)
class AggregatedSettings(UpSettings):
    """The settings of `baton serve`."""

    prefill: int | None = setting(0, "The number of prefill nodes.", minimum=0, maximum=256)


@dataclass(frozen=True, kw_only=True)
class RunBatchSettings(RoleSettings, TransferSettings, InputSettings, EngineSettings, LogSettings):
    input_file: str | None = setting(None, "The requests, as JSON lines in the format of OpenAI's batches.", short="-i")
    output_file: str | None = setting(None, "The file for the results, with a line for each request.", short="-o")
    served_model_name: list[str] | None = setting(
        None, "The name by which the requests ask for the model, instead of MODEL. Repeat the flag for several."
    )
    prefill: int = setting(0, "The number of prefill nodes.", minimum=0, maximum=256)
    decode: int = setting(1, "The number of decode nodes.", minimum=1, maximum=256)
    max_concurrency: int = setting(512, "The most requests that are in progress at once.", minimum=1, maximum=8192)
    log_level: Literal["debug", "info", "warning", "error"] = setting("warning", "The lowest severity that is logged.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.input_file or not self.output_file:
            raise StartupError("Name both files, as in: baton run-batch MODEL -i requests.jsonl -o results.jsonl")


@dataclass(frozen=True, kw_only=True)
class ClientSettings(ApiKeySettings):
    url: str = setting("http://127.0.0.1:8000", "The router's URL.")


@dataclass(frozen=True, kw_only=True)
class StatusSettings(ClientSettings):
    watch: bool = setting(False, "Refresh the table every second until Ctrl-C.")


@dataclass(frozen=True, kw_only=True)
class ChatSettings(ClientSettings):
    model_name: str | None = setting(None, "The model to chat with, if the router has several.")
    system_prompt: str | None = setting(None, "The system message that starts the conversation.")
    quick: str | None = setting(None, "Send this one message, print the response and exit.")
    temperature: float | None = setting(None, "The sampling temperature. The default is the model's.", minimum=0)
    max_tokens: int | None = setting(None, "The maximum number of output tokens per response.", minimum=1)


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    output_json: str | None = setting(None, "Write the results to this JSON file.")
    plot: str | None = setting(None, "Plot the results in this file (.png, .svg or .pdf).")

    def __post_init__(self) -> None:
        super().__post_init__()
        names_by_file: dict[Path, str] = {}
        for name in ("output_json", "plot", "output_config", "output_values"):
            if path := getattr(self, name, None):
                other = names_by_file.setdefault(Path(path).expanduser().resolve(), name)
                if other != name:
                    raise StartupError(f"{flag(other)} and {flag(name)} name the same file. Change one of them.")
