"""LoRA adapters."""

from dataclasses import dataclass

from common_engine.config.fields import setting
from common_engine.config.model import ModelSettings
from common_engine.support.errors import StartupError, brief

_DEFAULT_MAX_LORAS = 8
_DEFAULT_MAX_LORA_RANK = 16


@dataclass(frozen=True, kw_only=True)
class LoRASettings(ModelSettings):
    lora_modules: list[str] | None = setting(
        None, "LoRA adapters in PEFT's format, each as name=folder or name=org/repository[@revision]."
    )
    max_loras: int | None = setting(
        None,
        "The maximum number of adapters in a node's memory. The others load on demand. "
        f"The default is {_DEFAULT_MAX_LORAS}.",
        minimum=1,
    )
    allowed_lora_sources: list[str] | None = setting(
        None,
        "A folder, or a pattern of Hugging Face names such as org/*, from which an operator may load adapters while "
        "the node runs. Repeat the flag for several. By default no adapter can be loaded then.",
    )
    max_lora_rank: int | None = setting(
        None,
        f"The largest rank of an adapter that is loaded while the node runs. The default is {_DEFAULT_MAX_LORA_RANK}. "
        "Those of --lora-modules may have any rank.",
        minimum=1,
        maximum=512,
    )

    def __post_init__(self) -> None:
        # This comes before the type check, whose message would not say what the list must hold.
        if isinstance(self.lora_modules, dict | str):
            raise StartupError(f"--lora-modules takes a list of name=path, not {brief(self.lora_modules)}.")
        super().__post_init__()
        _ = self.lora_sources  # Parsing the entries validates them.

    @property
    def lora_sources(self) -> dict[str, str]:
        """Maps each adapter's name to its folder or its Hugging Face repository."""
        sources: dict[str, str] = {}
        for entry in self.lora_modules or ():
            name, _, source = (part.strip() for part in entry.partition("="))
            if not (name.isprintable() and name and source):
                raise StartupError(f"--lora-modules takes name=path, not {brief(entry)}.")
            if name in sources or name == self.model:
                raise StartupError(f"--lora-modules has the name {brief(name)}, which is taken. Choose another.")
            sources[name] = source
        return sources

    @property
    def num_lora_slots(self) -> int:
        """The number of adapters for which a node reserves memory."""
        max_loras = self.max_loras or _DEFAULT_MAX_LORAS
        return max_loras if self.allowed_lora_sources else min(max_loras, len(self.lora_modules or ()))

    @property
    def runtime_lora_rank(self) -> int:
        """Every linear layer keeps room for this rank, for adapters that are not known at the start."""
        return (self.max_lora_rank or _DEFAULT_MAX_LORA_RANK) if self.allowed_lora_sources else 0
