"""A node's description of its model, from which a router prepares that model's requests with no files of its own."""

import json
import os
from pathlib import Path

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import NodeSettings
from common_engine.config.fields import flag
from common_engine.config.model import CARD_SETTINGS
from common_engine.frontend.chat.template import read_template_file
from common_engine.frontend.model_identity import config_digest, tokenizer_digest
from common_engine.frontend.sampling_defaults import read_overrides
from common_engine.protocol import node_pb2 as pb
from common_engine.support.digests import digest_of, file_digest

# With config.json and the vocabulary, the files whose paths begin like this decide how a request is prepared.
_TEMPLATE_FILES = (
    "chat_template.",
    "additional_chat_templates/",
    "tokenizer_config.",
    "generation_config.",
    "encoding/",
)


def make_model_card(settings: NodeSettings, checkpoint: Checkpoint, *, with_files: bool) -> pb.ModelCard:
    values = {name: getattr(settings, name) for name in CARD_SETTINGS}
    values["served_model_name"] = settings.served_names
    # Unlike `Path.is_file`, this takes a template that is too long to be a path.
    if settings.chat_template and os.path.isfile(os.path.expanduser(settings.chat_template)):  # noqa: PTH111, PTH113
        values["chat_template"] = read_template_file(Path(settings.chat_template).expanduser())
    if settings.generation_config not in ("auto", "vllm"):
        values |= {"generation_config": "vllm", "override_generation_config": json.dumps(read_overrides(settings))}
    files = checkpoint.frontend_files()
    # The model's folder may have another path on each host.
    identity = {flag(name): digest_of(value) for name, value in values.items() if name != "model"}
    identity |= {name: file_digest(path) for name, path in files.items() if name.startswith(_TEMPLATE_FILES)}
    identity |= {"config.json": config_digest(checkpoint), "the tokeniser": tokenizer_digest(checkpoint)}
    contents = {name: path.read_bytes() for name, path in files.items()} if with_files else {}
    return pb.ModelCard(settings=json.dumps(values), identity=identity, files=contents)


def unpack_files(card: pb.ModelCard, checkpoint: Checkpoint) -> None:
    """Writes the card's files into the checkpoint's folder."""
    for name, content in card.files.items():
        path = checkpoint.folder / checkpoint.checked_name(name, "a node's model card")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
