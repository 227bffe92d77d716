"""How a pooling model turns a prompt's hidden states into an embedding, or into the logits of its labels."""

from dataclasses import dataclass
from typing import Literal

# These are the names that sentence-transformers uses.
PoolingMode = Literal["cls", "lasttoken", "mean", "max", "mean_sqrt_len_tokens", "weightedmean"]


@dataclass(frozen=True, kw_only=True)
class DenseConfig:
    """A linear layer of sentence-transformers that follows the pooling."""

    weights_file: str  # within the model's folder
    weights_digest: str
    input_size: int
    output_size: int
    has_bias: bool
    has_tanh: bool


@dataclass(frozen=True, kw_only=True)
class PoolerConfig:
    mode: PoolingMode
    is_bidirectional: bool  # The model is an encoder, as BERT is.
    max_seq_length: int | None = None
    lowercases: bool = False
    prompts: tuple[tuple[str, str], ...] = ()  # the names and texts of those that may go before an input
    default_prompt_name: str | None = None

    # Only an embedding model sets these.
    dense_layers: tuple[DenseConfig, ...] = ()
    normalizes: bool = False
    include_prompt: bool = True  # whether the tokens of one of `prompts` count towards the embedding

    # Only a classifier sets these.
    labels: tuple[str, ...] = ()
    activation: Literal["identity", "sigmoid", "softmax"] = "identity"
