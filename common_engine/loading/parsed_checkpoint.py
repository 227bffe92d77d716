"""The config and vocabulary that `baton up` parses once, so that its nodes need not import transformers."""

from typing import NamedTuple

from common_engine.checkpoint.files import Checkpoint
from common_engine.config.model_config import ModelConfig
from common_engine.frontend.tokenizer import Vocabulary
from common_engine.support.digests import file_stamp


class ParsedCheckpoint(NamedTuple):
    config: ModelConfig  # as `read_config` returns it
    vocabulary: Vocabulary
    file_stamps: dict[str, str]  # as `stamp_files` returned them before the parsing

    def is_current(self, checkpoint: Checkpoint) -> bool:
        """A local folder may change before a node starts, such as while its weights are hashed."""
        return self.file_stamps == stamp_files(checkpoint)


def stamp_files(checkpoint: Checkpoint) -> dict[str, str]:
    if checkpoint.commit:  # A commit's files never change.
        return {}
    return {path.name: file_stamp(path) for path in checkpoint.folder.glob("*") if path.is_file()}
