"""Makes a model's folder with no download: a config, and a tokeniser of its size. The weights are random."""

import importlib.metadata
import itertools
import json
import string
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.gpu_report.workloads import Workload

_END_TOKEN = "<|end_of_text|>"


def engine_settings(workload: Workload) -> dict[str, Any]:
    """Returns the settings of an engine for the workload's model, whose folder goes when the item ends."""
    folder = Path(tempfile.mkdtemp())
    # Without a version, transformers warns that a vocabulary of this size may be a faulty one of Mistral's.
    config = workload.model_config | {"transformers_version": importlib.metadata.version("transformers")}
    (folder / "config.json").write_text(json.dumps(config))
    _tokenizer(workload.model_config["vocab_size"]).save(str(folder / "tokenizer.json"))
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END_TOKEN}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return {"model": str(folder), "load_format": "dummy", "device": workload.device} | workload.engine_settings


def _tokenizer(vocab_size: int) -> Tokenizer:
    """It is a byte-level BPE, like Llama 3's, so the router does the same work for each token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(2))
    num_words = vocab_size - len(alphabet) - 1
    words = ["".join(letters) for letters in itertools.islice(itertools.chain.from_iterable(spellings), num_words)]
    vocabulary = {token: index for index, token in enumerate(alphabet + words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END_TOKEN])
    return tokenizer
