"""Builds the tokeniser of a model that publishes a tiktoken vocabulary with a Python class around it, as Kimi does.

The pattern that splits text is only in that class. It is read from the source, which is never run.
"""

import ast
from typing import Any

from common_engine.checkpoint.files import Checkpoint
from common_engine.support.errors import StartupError

TIKTOKEN_FILE = "tiktoken.model"


def load_tiktoken_tokenizer(checkpoint: Checkpoint) -> Any:
    from tokenizers import AddedToken
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    config = checkpoint.json("tokenizer_config.json")
    backend = TikTokenConverter(
        str(checkpoint.file(TIKTOKEN_FILE)), pattern=_read_pattern(checkpoint), extra_special_tokens=[]
    ).converted()
    added = {int(token_id): token for token_id, token in (config.get("added_tokens_decoder") or {}).items()}
    # Tokens get their ids in order, so those that the config leaves out need names too.
    for token_id in range(backend.get_vocab_size(), max(added, default=0) + 1):
        token = added.get(token_id, {"content": f"<|reserved_token_{token_id}|>", "special": True})
        backend.add_tokens([AddedToken(token["content"], normalized=False, special=token.get("special", False))])
    named_tokens = {
        key: value for key, value in config.items() if key in ("bos_token", "eos_token", "unk_token", "pad_token")
    }
    pretrained = PreTrainedTokenizerFast(tokenizer_object=backend, **named_tokens)
    template_file = checkpoint.folder / "chat_template.jinja"
    pretrained.chat_template = (
        template_file.read_text("utf-8") if template_file.is_file() else config.get("chat_template")
    )
    return pretrained


def _read_pattern(checkpoint: Checkpoint) -> str:
    """Finds what the class assigns to `pat_str`: a string, or a list of alternatives that it joins."""
    for path in sorted(checkpoint.folder.glob("tokenization_*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Assign([ast.Name("pat_str") | ast.Attribute(attr="pat_str")], ast.Constant(str(pattern))):
                    return pattern
                case ast.Assign(
                    [ast.Name("pat_str") | ast.Attribute(attr="pat_str")],
                    ast.Call(ast.Attribute(ast.Constant(str(separator)), "join"), [alternatives]),
                ):
                    return separator.join(ast.literal_eval(alternatives))
    raise StartupError(
        f"The tokeniser of {checkpoint.source.model} is code of its own, in which Baton finds no pat_str for its "
        f"{TIKTOKEN_FILE}. Convert it to a tokenizer.json."
    )
