"""The digests by which a router tells whether a node runs its model. Routers and nodes both compute them here."""

import dataclasses

from common_engine.checkpoint.files import Checkpoint
from common_engine.checkpoint.pooling_files import read_pooler_config
from common_engine.frontend.multimodal.families import PROCESSOR_FILES, takes_media
from common_engine.frontend.tokenizer import vocabulary_file
from common_engine.support.digests import digest_of, file_digest, file_stamp
from common_engine.support.errors import StartupError

# These record how a checkpoint was saved, or give a default that --dtype may override.
_IGNORED_CONFIG_KEYS = ("_name_or_path", "transformers_version", "use_cache", "dtype", "torch_dtype")


def tokenizer_digest(checkpoint: Checkpoint) -> str:
    return file_digest(vocabulary_file(checkpoint))


def config_digest(checkpoint: Checkpoint) -> str:
    """Covers config.json, and any other file that changes what the model is given or how its output is pooled."""
    config = {key: value for key, value in checkpoint.json("config.json").items() if key not in _IGNORED_CONFIG_KEYS}
    others = []
    if takes_media(checkpoint):
        others += [*map(checkpoint.json, PROCESSOR_FILES), checkpoint.source.processor_overrides()]
    if pooler := read_pooler_config(checkpoint):
        others.append(dataclasses.asdict(pooler))
    return digest_of([config, *others] if others else config)


def weights_origin(checkpoint: Checkpoint) -> str:
    """Identifies the weights without reading them: by the hub's commit, or by the state of a folder's files.

    Equal origins mean equal weights. Equal weights may have different origins, as a copy of a folder does.
    The origin is empty if the folder has no weights.
    """
    if checkpoint.commit:
        return checkpoint.pinned_name
    try:
        return digest_of([file_stamp(path) for path in checkpoint.weight_files()])
    except (StartupError, OSError):
        return ""
