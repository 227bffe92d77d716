"""The settings of `baton up` and of the client commands."""

from dataclasses import dataclass

from common_engine.config import EngineSettings, TransferSettings
from common_engine.config.fields import setting
from common_engine.support.errors import StartupError
from router.config import ApiKeySettings, RouterSettings


@dataclass(frozen=True, kw_only=True)
class UpSettings(TransferSettings, EngineSettings, RouterSettings):
    prefill: int = setting(1, "Prefill nodes. With 0, decode nodes compute their own prompts.", minimum=0, maximum=256)
    decode: int = setting(1, "Decode nodes.", minimum=1, maximum=256)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.placement == "remote" and not self.prefill:
            raise StartupError("--placement remote needs a prefill node. Raise --prefill, or drop --placement.")
        for name in self.adapter_sources.keys() & set(self.served_model_name or ()):
            raise StartupError(f"--lora-modules has the name {name!r}, which --served-model-name has too. Change one.")


@dataclass(frozen=True, kw_only=True)
class ClientSettings(ApiKeySettings):
    url: str = setting("http://127.0.0.1:8000", "The router's address.")


@dataclass(frozen=True, kw_only=True)
class StatusSettings(ClientSettings):
    watch: bool = setting(False, "Keep the table up to date until Ctrl-C.")


@dataclass(frozen=True, kw_only=True)
class ChatSettings(ClientSettings):
    system_prompt: str | None = setting(None, "A system message to begin with.")
    quick: str | None = setting(None, "Send this one message, print the answer and exit.")
    temperature: float | None = setting(None, "The sampling temperature. The default is the model's.", minimum=0)
    max_tokens: int | None = setting(None, "The longest answer, in tokens.", minimum=1)
