"""Gives a native model's weights the names that its file uses, whatever a checkpoint wraps around them."""

import re

# A multimodal checkpoint keeps its language model under one of several prefixes, and Mamba's names differ from Llama's.
_RENAMINGS = [
    (re.compile(r"^(language_model\.model|model\.language_model|model\.text_model|backbone)\."), "model."),
    (re.compile(r"^language_model\.lm_head\."), "lm_head."),
    # transformers saves Kimi K2.5's layers under this name, though the published checkpoint does not.
    (re.compile(r"^model\.blocks\."), "model.layers."),
    (re.compile(r"^model\.embeddings?\."), "model.embed_tokens."),
    (re.compile(r"^model\.norm_f\."), "model.norm."),
]


def native_name(stored_name: str) -> str:
    for pattern, replacement in _RENAMINGS:
        stored_name = pattern.sub(replacement, stored_name)
    return stored_name
