"""A model's files: a folder, or one commit of a repository on the Hugging Face hub."""

import glob
import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common_engine.checkpoint import hub
from common_engine.checkpoint.overrides import apply_overrides
from common_engine.config import ModelSettings
from common_engine.support.digests import file_digests, file_stamp, remember_digest
from common_engine.support.errors import StartupError, brief, first_line

log = logging.getLogger("baton.hub")

_SHA256 = re.compile(r"[0-9a-f]{64}")
_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    # These are the files of sentence-transformers.
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
    "*_Dense/config.json",
    "*_Dense/model.safetensors",
    _WEIGHTS_INDEX,
]
# Most models have the same information in config.json and tokenizer.json, so they can start offline without these.
_SECONDARY_FILES = [
    "config.*.json",
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
    "tokenizer.*.json",
    "tokenization_*.py",  # It is read for a tiktoken vocabulary's pattern, and never run.
    "encoding/encoding_*.py",  # It is run only with --trust-remote-code.
    "added_tokens.json",
    "chat_template.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model*",
    "spiece.model",
    "spm.model",
    "sentencepiece*.model",
    "tiktoken.model",
    "*.tiktoken",
    "tekken.json",
]


def parse_source(text: str, beside: ModelSettings | None = None) -> ModelSettings:
    """Reads the name of an adapter or a draft model: a folder, or a repository with an optional @revision.

    It is downloaded to the same place as the model that it is `beside`, and is trusted as far.
    """
    beside = beside or ModelSettings()
    is_folder = text.startswith((".", "/", "~")) or Path(text).exists()
    name, _, revision = (text, "", "") if is_folder else text.partition("@")
    return ModelSettings(
        model=name,
        revision=revision or None,
        download_dir=beside.download_dir,
        trust_remote_code=beside.trust_remote_code,
    )


@dataclass(frozen=True)
class Checkpoint:
    source: ModelSettings
    folder: Path
    commit: str | None = None  # Every file comes from this commit on the hub. It is None for a local folder.

    @classmethod
    def open(cls, source: ModelSettings) -> "Checkpoint":
        """Finds or downloads a model's files, except its weights."""
        checkpoint = cls._find(source, "config.json", _SMALL_FILES, _SECONDARY_FILES)
        # transformers would fail on this while it loads the tokeniser, and not say why.
        if not isinstance(checkpoint.json("config.json").get("quantization_config") or {}, dict):
            raise StartupError(f"The quantization_config of {source.model} is not a JSON object. Fix its config.json.")
        return checkpoint

    @classmethod
    def of_draft_heads(cls, source: ModelSettings) -> "Checkpoint":
        """Finds or downloads the config and the weights of draft heads, which use the target model's tokeniser."""
        return cls._find(source, "config.json", ["*.safetensors"])

    @classmethod
    def of_adapter(cls, source: ModelSettings) -> "Checkpoint":
        """Finds or downloads the config and the weights of a LoRA adapter."""
        return cls._find(source, "adapter_config.json", ["adapter_model.safetensors"])

    @classmethod
    def _find(
        cls, source: ModelSettings, config_name: str, patterns: list[str], secondary: Sequence[str] = ()
    ) -> "Checkpoint":
        folder = Path(source.model).expanduser()
        commit = None
        if not source.model.strip():
            raise StartupError("The model's name is empty. Give a Hugging Face name or a folder.")
        if folder.is_dir():
            if source.revision:
                raise StartupError(f"--revision is for Hugging Face models, and {source.model} is a folder. Drop it.")
        elif folder.exists() or source.model.startswith((".", "/", "~")):
            raise StartupError(f"{source.model} is not a folder. Give the folder that holds its {config_name}.")
        else:
            commit = hub.resolve_commit(source, config_name)
            folder = _snapshot(source, commit, [config_name, *patterns], secondary)
        checkpoint = cls(source, folder, commit)
        checkpoint.file(config_name)
        return checkpoint

    @property
    def pinned_name(self) -> str:
        """The name from which `parse_source` finds these same files, even after the hub's branches have moved."""
        return f"{self.source.model}@{self.commit}" if self.commit else self.source.model

    def frontend_files(self) -> dict[str, Path]:
        """Returns the files from which requests are prepared, by their paths in the folder."""
        paths = {path for pattern in (*_SMALL_FILES, *_SECONDARY_FILES) for path in self.folder.glob(pattern)}
        paths.discard(self.folder / _WEIGHTS_INDEX)
        return {path.relative_to(self.folder).as_posix(): path for path in sorted(paths) if path.is_file()}

    def with_weights(self) -> "Checkpoint":
        """Downloads the weights if they are on the hub, and checks that all their files are there."""
        files_before = set(self.folder.rglob("*")) if self.commit else set()
        # The single file is tried first, because the index is used only if the commit has no such file.
        self._download([glob.escape(self._named_weights() or _WEIGHTS)])
        self._download([glob.escape(name) for name in self._weight_names()])
        for path in self.weight_files():
            # The cache names a file by the hub's SHA-256 of it, which is right for one that has only just arrived.
            if self.commit and path not in files_before and _SHA256.fullmatch(path.resolve().name):
                remember_digest(path, path.resolve().name, file_stamp(path))
        return self

    def with_code(self) -> "Checkpoint":
        """Downloads the model's Python files, for `--trust-remote-code`."""
        self._download(["*.py"])
        return self

    def weight_checksums(self) -> list[str]:
        """Returns the SHA-256 of each weights file. If the files are not cached, the hub is asked for the digests."""
        try:
            return file_digests(self.weight_files())
        except StartupError:
            if not self.commit:
                raise
        listed = hub.list_checksums(self.source.model, self.commit)
        names = [_WEIGHTS] if _WEIGHTS in listed and not self._named_weights() else self._weight_names()
        missing = [name for name in names if not listed.get(name)]
        if missing:
            raise StartupError(f"The hub lists no checksum for {missing[0]} of {self.source.model}.")
        return [listed[name] for name in names]

    def text_config(self) -> dict[str, Any]:
        """Returns config.json. In a multimodal model, the values of the language model replace those around it."""
        config = self.json("config.json")
        inner = config.get("text_config")
        return (
            config | {key: value for key, value in inner.items() if value is not None}
            if isinstance(inner, dict)
            else config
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
        """Returns the object in a JSON file, which is empty if there is no such file. config.json gets overridden."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.is_file() else {}
        except (OSError, ValueError) as error:
            raise StartupError(f"Cannot read {path}: {first_line(error)}. Fix it or fetch it again.") from None
        if not isinstance(content, dict):
            raise StartupError(f"{path} does not hold a JSON object. Fix it or fetch it again.")
        return apply_overrides(content, self.source.config_overrides()) if name == "config.json" else content

    def _download(self, patterns: list[str]) -> None:
        if self.commit:
            hub.download_snapshot(self.source, self.commit, ["config.json", *patterns])

    def _named_weights(self) -> str | None:
        """Returns the weights file or index that config.json names, if it names one."""
        name = self.json("config.json").get("transformers_weights")
        return None if name is None else self.checked_name(name, "config.json")

    def _weight_names(self) -> list[str]:
        """As in transformers, a single file comes before an index, which `save_pretrained` may have left behind."""
        name = self._named_weights()
        if name is None:
            is_sharded = not (self.folder / _WEIGHTS).is_file() and (self.folder / _WEIGHTS_INDEX).is_file()
            name = _WEIGHTS_INDEX if is_sharded else _WEIGHTS
        if not name.endswith(".index.json"):
            return [name]
        weight_map = self.json(name).get("weight_map")
        if not (isinstance(weight_map, dict) and weight_map):
            raise StartupError(f"{self.folder / name} is missing or has no weight_map. Fix it or fetch it again.")
        return sorted({self.checked_name(shard, name) for shard in weight_map.values()})

    def checked_name(self, name: object, named_in: str) -> str:
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise StartupError(f"{self.folder / named_in} names {brief(name)}, which is no file in its folder. Fix it.")
        return name


def _snapshot(source: ModelSettings, commit: str, patterns: list[str], secondary: Sequence[str]) -> Path:
    """Downloads a commit's files. If the hub fails, a cache that lacks only secondary files is enough."""
    try:
        return hub.download_snapshot(source, commit, [*patterns, *secondary])
    except StartupError as error:
        folder = hub.cached_snapshot(source, commit, patterns)
        if folder is None or not (folder / "tokenizer.json").is_file():
            raise
        log.warning(f"{error} Going on with the files that are cached.")
        return folder
