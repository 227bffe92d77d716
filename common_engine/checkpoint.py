"""A model's files, in a folder or fetched from the Hugging Face hub."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common_engine.config import ModelSettings
from common_engine.errors import StartupError, first_line
from common_engine.protocol.fingerprint import digest_of
from common_engine.resources import cache_folder

_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
_REQUIRED = ["config.json", "tokenizer.json"]
_OPTIONAL = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    _WEIGHTS_INDEX,
]


@dataclass(frozen=True)
class Checkpoint:
    source: ModelSettings
    folder: Path

    @classmethod
    def open(cls, source: ModelSettings) -> "Checkpoint":
        """Finds or fetches everything but the weights."""
        return cls._find(source, _REQUIRED, _OPTIONAL)

    @classmethod
    def of_heads(cls, source: ModelSettings) -> "Checkpoint":
        """Of a drafter that has no tokeniser of its own, with its weights."""
        return cls._find(source, ["config.json"], ["*.safetensors"])

    @classmethod
    def of_adapter(cls, source: ModelSettings) -> "Checkpoint":
        return cls._find(source, ["adapter_config.json", "adapter_model.safetensors"], [])

    @classmethod
    def _find(cls, source: ModelSettings, required: list[str], optional: list[str]) -> "Checkpoint":
        folder = Path(source.model).expanduser()
        if not source.model.strip():
            raise StartupError("The model's name is empty. Give a Hugging Face name or a folder.")
        if folder.is_dir():
            if source.revision:
                raise StartupError(f"--revision is for Hugging Face models, and {source.model} is a folder. Drop it.")
        elif folder.exists() or source.model.startswith((".", "/", "~")):
            raise StartupError(f"{source.model} is not a folder. Give the folder that holds its {required[0]}.")
        else:
            folder = _snapshot(source, required, optional)
        checkpoint = cls(source, folder)
        checkpoint.file(required[0])
        return checkpoint

    def with_weights(self) -> "Checkpoint":
        checkpoint = self._with(self._weight_names(), [])
        checkpoint.weight_files()
        return checkpoint

    def with_code(self) -> "Checkpoint":
        classes = (self.json("config.json").get("auto_map") or {}).values()
        return self._with(
            [f"{name.partition('.')[0]}.py" for name in classes if isinstance(name, str) and "--" not in name], ["*.py"]
        )

    def weight_files(self) -> list[Path]:
        return [self.safetensors(name) for name in self._weight_names()]

    def safetensors(self, name: str) -> Path:
        if not (self.folder / name).is_file():
            raise StartupError(
                f"{self.source.model} has no {name}. Baton never loads pickled weights (.bin or .pt), "
                "so if it has those, convert them with `save_pretrained`."
            )
        return self.folder / name

    def file(self, name: str) -> Path:
        if not (self.folder / name).is_file():
            raise StartupError(f"{self.source.model} has no {name}. Baton reads what `save_pretrained` writes today.")
        return self.folder / name

    def json(self, name: str) -> dict[str, Any]:
        """A JSON file's object, which is empty if there is no such file."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.is_file() else {}
        except (OSError, ValueError) as error:
            raise StartupError(f"Cannot read {path}: {first_line(error)}. Fix it or fetch it again.") from None
        if not isinstance(content, dict):
            raise StartupError(f"{path} does not hold a JSON object. Fix it or fetch it again.")
        return content

    def _with(self, required: list[str], optional: list[str]) -> "Checkpoint":
        if Path(self.source.model).expanduser().is_dir():
            return self
        return Checkpoint(self.source, _snapshot(self.source, _REQUIRED + required, _OPTIONAL + optional))

    def _weight_names(self) -> list[str]:
        return sorted(set(self.json(_WEIGHTS_INDEX).get("weight_map", {}).values())) or [_WEIGHTS]


def _snapshot(source: ModelSettings, required: list[str], optional: list[str]) -> Path:
    """The hub cache's folder for the model. The network is used only if a file is missing from it."""
    from huggingface_hub import snapshot_download

    def fetch(offline: bool) -> Path:
        patterns = required + optional
        return Path(
            snapshot_download(source.model, revision=source.revision, allow_patterns=patterns, local_files_only=offline)
        )

    cached = None
    with contextlib.suppress(Exception):
        folder = fetch(offline=True)
        if all((folder / name).is_file() for name in required):
            cached = folder
    if cached and _is_complete(cached):
        return cached
    try:
        folder = fetch(offline=False)
    except Exception as error:
        if cached:
            return cached
        raise StartupError(_explain(error, source)) from None
    with contextlib.suppress(OSError):
        _receipt(folder).parent.mkdir(parents=True, exist_ok=True)
        _receipt(folder).touch()
    return folder


def _is_complete(folder: Path) -> bool:
    """An optional file that is missing may not exist, or may have been left out by an interrupted download."""
    has = {path.name for path in folder.iterdir()}
    usual = has >= {"generation_config.json", "tokenizer_config.json"} and bool(has & {_WEIGHTS, _WEIGHTS_INDEX})
    return usual or _receipt(folder).exists()


def _receipt(folder: Path) -> Path:
    return cache_folder() / "fetched" / digest_of([str(folder), sorted(path.name for path in folder.iterdir())])


def _explain(error: BaseException, source: ModelSettings) -> str:
    from huggingface_hub import errors

    name = source.model
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {source.revision}. Check the revision."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{name} is neither a folder nor a model on Hugging Face. Check the name; if it is private, set HF_TOKEN."
        )
    wanted = f"{name} at revision {source.revision}" if source.revision else name
    cause = first_line(error.__cause__ or error).rstrip(".")
    return f"Cannot download {wanted} ({cause}). Check the name, the network and the disk, or give a model folder."
