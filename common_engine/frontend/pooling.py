"""Makes the requests of a pooling model, and turns their results into embeddings, scores and probabilities."""

import functools
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
from tokenizers import Encoding

from common_engine.checkpoint.files import Checkpoint
from common_engine.config.pooler import PoolerConfig
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.protocol.params import check_integer
from common_engine.protocol.request import Limits, PoolingSpec, Request, Task, check_token_ids
from common_engine.support.errors import RequestError, brief

T = TypeVar("T")
Vector = npt.NDArray[np.float32]
# sentence-transformers looks for a query's prompt and a document's under these names, in this order.
_QUERY_PROMPT_NAMES = ("query",)
_DOCUMENT_PROMPT_NAMES = ("document", "passage", "corpus")


@dataclass(kw_only=True)
class PoolingParams:
    """The fields have vLLM's names, apart from `prompt_name`. `docs/embeddings.md` describes each."""

    dimensions: int | None = None
    # This is the normalisation of an embedding, or a classifier's sigmoid or softmax. None leaves it to the model.
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    prompt_name: str | None = None
    add_special_tokens: bool = True


class PoolingPrompt(NamedTuple):
    token_ids: Sequence[int]
    num_unpooled_tokens: int = 0  # at its start
    second_segment_start: int = 0


class _EncodedText(NamedTuple):
    encoding: Encoding  # It is cut to the model's limit.
    num_tokens: int  # before the cut


class PoolingProcessor:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, config: PoolerConfig) -> None:
        self.config = config
        model_config = checkpoint.text_config()
        dense_layers = config.dense_layers
        self._embedding_size: int = dense_layers[-1].output_size if dense_layers else model_config["hidden_size"]
        has_token_types = "token_type_ids" in tokenizer.pretrained.model_input_names
        self._has_token_types = (
            has_token_types and config.is_bidirectional and model_config.get("type_vocab_size", 2) > 1
        )
        self._classifier_pad_id = model_config.get("pad_token_id") if config.labels else None
        self._tokenizer = tokenizer
        self._prompts = dict(config.prompts)

    def check_params(self, params: PoolingParams, limits: Limits) -> None:
        if params.dimensions is not None:
            if self.config.labels:
                raise RequestError("dimensions is for embeddings, and this model is a classifier.", "dimensions")
            check_integer("dimensions", params.dimensions, 1, self._embedding_size)
        if params.truncate_prompt_tokens not in (None, -1):
            check_integer("truncate_prompt_tokens", params.truncate_prompt_tokens, 1, limits.context)
        if params.prompt_name is not None and params.prompt_name not in self._prompts:
            known = ", ".join(self._prompts) or "it has none"
            raise RequestError(f"{brief(params.prompt_name)} is not a prompt of this model ({known}).", "prompt_name")

    def tokenize_all(
        self, inputs: Sequence[str | Sequence[int]], params: PoolingParams, limits: Limits
    ) -> list[PoolingPrompt]:
        return _for_each("input", inputs, lambda each: self._tokenize_input(each, params, limits))

    def _tokenize_input(self, text_or_ids: str | Sequence[int], params: PoolingParams, limits: Limits) -> PoolingPrompt:
        if isinstance(text_or_ids, str):
            return self._tokenize([text_or_ids], params.prompt_name, params, limits)
        if params.prompt_name is not None:
            raise RequestError("prompt_name is for text, and the input is token ids.", "prompt_name")
        max_length = _max_length(params, limits)
        if len(text_or_ids) > max_length and params.truncate_prompt_tokens is None:
            raise _too_long(limits)
        try:
            check_token_ids("input", text_or_ids, limits.vocab_size)
        except RequestError as error:
            advice = "LangChain sends the ids of OpenAI's tokeniser unless check_embedding_ctx_length is False."
            raise RequestError(f"{error} {advice}", "input") from None
        return PoolingPrompt(text_or_ids[:max_length])

    def tokenize_pairs(
        self, queries: Sequence[str], documents: Sequence[str], params: PoolingParams, limits: Limits
    ) -> list[PoolingPrompt]:
        """Returns the prompts for `scores`. There is one query for all the documents, or one for each.

        A cross-encoder reads each pair as one prompt. An embedding model embeds the queries and then the documents.
        """
        if not documents or len(queries) not in (1, len(documents)):
            raise RequestError(
                f"There are {len(queries)} queries and {len(documents)} documents. "
                "Give at least one document, and one query for all of them or one for each."
            )
        if self.config.labels:
            pairs = list(zip(list(queries) * (len(documents) // len(queries)), documents, strict=True))
            # One query goes with every document, and is tokenised only once.
            encode = functools.lru_cache(maxsize=2)(self._encode)
            return _for_each(
                "documents", pairs, lambda pair: self._tokenize(list(pair), params.prompt_name, params, limits, encode)
            )
        query_prompt = params.prompt_name or self._first_known(_QUERY_PROMPT_NAMES)
        document_prompt = self._first_known(_DOCUMENT_PROMPT_NAMES)
        prompts = _for_each("query", queries, lambda text: self._tokenize([text], query_prompt, params, limits))
        prompts += _for_each(
            "documents", documents, lambda text: self._tokenize([text], document_prompt, params, limits)
        )
        return prompts

    def request(
        self, prompt: PoolingPrompt, limits: Limits, *, priority: int, cache_salt: str, adapter: str
    ) -> Request:
        length = len(prompt.token_ids)
        is_last = self.config.mode == "lasttoken"
        start = self._last_position(prompt.token_ids) if is_last else min(prompt.num_unpooled_tokens, length - 1)
        pooling = PoolingSpec(
            start=start,
            end=start + 1 if is_last or self.config.mode == "cls" else length,
            is_bidirectional=self.config.is_bidirectional,
            second_segment_start=prompt.second_segment_start,
        )
        request = Request(
            prompt=array("I", prompt.token_ids),
            task=Task.CLASSIFY if self.config.labels else Task.EMBED,
            pooling=pooling,
            priority=priority,
            cache_salt=cache_salt,
            adapter=adapter,
        )
        limits.check(request)
        return request

    def embedding(self, pooled: Vector, params: PoolingParams) -> Vector:
        """It is cut to its dimensions first, so that a normalised embedding still has unit length."""
        vector = pooled[: params.dimensions]
        normalizes = self.config.normalizes if params.use_activation is None else params.use_activation
        return _unit_vector(vector).astype(np.float32) if normalizes else vector

    def probabilities(self, logits: Vector, params: PoolingParams) -> list[float]:
        values = logits.astype(np.float64)
        activation = self.config.activation
        if params.use_activation is False:
            activation = "identity"
        elif params.use_activation and activation == "identity":
            activation = "sigmoid"
        if activation == "sigmoid":
            values = np.exp(-np.logaddexp(0, -values))
        elif activation == "softmax":
            values = np.exp(values - np.logaddexp.reduce(values))
        return list(values.tolist())

    def scores(self, results: Sequence[Vector], num_documents: int, params: PoolingParams) -> list[float]:
        """Takes the results of the prompts of `tokenize_pairs`. Two embeddings score their cosine similarity."""
        if self.config.labels:
            return [self.probabilities(logits, params)[0] for logits in results]
        vectors = np.stack([_unit_vector(pooled[: params.dimensions]) for pooled in results])
        return list((vectors[:-num_documents] * vectors[-num_documents:]).sum(axis=1).tolist())

    def _last_position(self, token_ids: Sequence[int]) -> int:
        """As in transformers, a classifier passes over the tokens at the end that have the padding token's id."""
        positions = reversed(range(len(token_ids)))
        return next((position for position in positions if token_ids[position] != self._classifier_pad_id), 0)

    def _first_known(self, names: Sequence[str]) -> str | None:
        return next((name for name in names if name in self._prompts), None)

    def _tokenize(
        self,
        texts: list[str],
        prompt_name: str | None,
        params: PoolingParams,
        limits: Limits,
        encode: Callable[[str, int], _EncodedText] | None = None,
    ) -> PoolingPrompt:
        """Takes one text or a pair. Truncation keeps the special tokens around them, as sentence-transformers does."""
        prompt = self._prompts.get(prompt_name or self.config.default_prompt_name or "", "")
        texts = [prompt + texts[0], *texts[1:]]
        num_special_tokens = self._tokenizer.num_special_tokens(len(texts) == 2) if params.add_special_tokens else 0
        room = _max_length(params, limits) - num_special_tokens
        if room < 0:
            message = f"truncate_prompt_tokens must leave room for the model's {num_special_tokens} special tokens."
            raise RequestError(message, "truncate_prompt_tokens")
        encoded = [(encode or self._encode)(text, limits.context) for text in texts]
        encodings = [each.encoding for each in encoded]
        lengths = [each.num_tokens for each in encoded]
        if sum(lengths) > room:
            if params.truncate_prompt_tokens is None:
                raise _too_long(limits)
            encodings = list(map(_truncated, encodings, _truncated_lengths(lengths, room)))
        joined = self._tokenizer.join(encodings, add_special_tokens=params.add_special_tokens)
        if not len(joined):
            raise RequestError("An input has no tokens.", "input")
        return PoolingPrompt(joined.ids, self._num_unpooled_tokens(prompt), self._second_segment_start(joined))

    def _encode(self, text: str, max_tokens: int) -> _EncodedText:
        encoding = self._tokenizer.encode_start(self._cased(text), max_tokens)
        return _EncodedText(_truncated(encoding, max_tokens), len(encoding))

    def _cased(self, text: str) -> str:
        return text.lower() if self.config.lowercases else text

    def _num_unpooled_tokens(self, prompt: str) -> int:
        """As in sentence-transformers, the special tokens before a prompt are left out with it."""
        if not prompt or self.config.include_prompt:
            return 0
        token_ids = self._tokenizer.encode(self._cased(prompt))
        return len(token_ids) - (token_ids[-1] in self._tokenizer.special_ids)

    def _second_segment_start(self, encoding: Encoding) -> int:
        type_ids: list[int] = encoding.type_ids
        return type_ids.index(1) if self._has_token_types and type_ids[-1] == 1 else 0


def _for_each(param: str, inputs: Sequence[T], tokenize: Callable[[T], PoolingPrompt]) -> list[PoolingPrompt]:
    """An error about an input says which of them it is."""
    prompts = []
    for index, each in enumerate(inputs):
        try:
            prompts.append(tokenize(each))
        except RequestError as error:
            if error.param != "input":
                raise
            raise RequestError(f"{param}[{index}]: {error}", param, code=error.code) from None
    return prompts


def _max_length(params: PoolingParams, limits: Limits) -> int:
    length = params.truncate_prompt_tokens
    return limits.context if length is None or length == -1 else length


def _truncated(encoding: Encoding, length: int) -> Encoding:
    """Returns a shortened copy."""
    if len(encoding) <= length:
        return encoding
    copy = Encoding.merge([encoding])
    # A cut keeps the rest as overflowing pieces, which a pair would multiply. A second cut leaves only one.
    copy.truncate(length + 1)
    copy.truncate(length)
    return copy


def _truncated_lengths(lengths: list[int], room: int) -> list[int]:
    """Of a pair, the longer text is cut first, until the two are equally long. The longer keeps any odd token."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]


def _too_long(limits: Limits) -> RequestError:
    return RequestError(
        f"An input is longer than the model's limit of {limits.context} tokens. "
        "Send truncate_prompt_tokens: -1 to have it cut.",
        "input",
        code="context_length_exceeded",
    )


def _unit_vector(vector: Vector) -> npt.NDArray[np.float64]:
    """numpy's own sum is used, because BLAS may round differently on another machine."""
    values = vector.astype(np.float64)
    unit: npt.NDArray[np.float64] = values / max(np.sqrt(np.square(values).sum()), 1e-12)
    return unit
