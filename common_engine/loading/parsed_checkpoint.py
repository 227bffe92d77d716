"""All that a node needs transformers for. `baton up` parses it once, so that its nodes need not import that."""

from typing import NamedTuple

from common_engine.checkpoint.files import Checkpoint
from common_engine.config.model_config import ModelConfig
from common_engine.frontend.model_identity import config_digest, tokenizer_digest
from common_engine.frontend.tokenizer import Vocabulary


class ParsedCheckpoint(NamedTuple):
    config: ModelConfig  # as `read_config` returns it
    vocabulary: Vocabulary
    digests: tuple[str, str]  # `parsed_files_digests`, since a local folder may change while the weights are hashed

    def is_current(self, checkpoint: Checkpoint) -> bool:
        return self.digests == parsed_files_digests(checkpoint)


def parsed_files_digests(checkpoint: Checkpoint) -> tuple[str, str]:
    return config_digest(checkpoint), tokenizer_digest(checkpoint)
