"""Turns what a user sends into engine requests. The router and `LLM` both prepare every request here."""

import dataclasses
import secrets
from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from common_engine.checkpoint.files import Checkpoint
from common_engine.checkpoint.pooling_files import read_pooler_config
from common_engine.config import InputSettings, MediaInputSettings
from common_engine.frontend.chat.encoder import ChatEncoder, find_chat_encoder
from common_engine.frontend.chat.format_detection import check_parser_names
from common_engine.frontend.chat.renderer import NO_IMAGES, Chat, ChatPrompt, ChatRenderer
from common_engine.frontend.chat.template import load_templates
from common_engine.frontend.grammar.builder import Grammar, build_grammar
from common_engine.frontend.model_identity import config_digest
from common_engine.frontend.model_tasks import ModelTask, check_task, tasks_of
from common_engine.frontend.multimodal.families import image_processor_class
from common_engine.frontend.output.choice import PLAIN_TEXT
from common_engine.frontend.output.parser import OutputStructure
from common_engine.frontend.pooling import PoolingProcessor
from common_engine.frontend.reasoning_limit import find_reasoning_limit
from common_engine.frontend.sampling_defaults import read_sampling_defaults
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.protocol.media import MediaItem
from common_engine.protocol.params import SEED_BITS, SamplingParams
from common_engine.protocol.request import Limits, Request, check_token_ids
from common_engine.support.errors import RequestError, StartupError
from common_engine.support.extras import require_extra

# These need optional libraries, so they are imported only for a model that uses them.
if TYPE_CHECKING:
    from common_engine.frontend.multimodal.image_inputs import ImageInputs
    from common_engine.frontend.multimodal.speech import SpeechProcessor

MAX_SALT_LENGTH = 1024
MAX_STOP_TOKENS = 1024
MAX_BAD_WORD_TOKENS = 4096


class EnginePrompt(NamedTuple):
    token_ids: Sequence[int]
    media: tuple[MediaItem, ...] = ()
    has_start_token: bool = False  # The tokeniser has added the first token, so truncation keeps it.


@dataclasses.dataclass(frozen=True)
class ProcessedInputs:
    """An engine request for each prompt, and what is needed to read their output."""

    requests: list[Request]
    structure: OutputStructure
    # If there is a grammar, it must pass a `GrammarChecker`, and the requests then come from `with_grammar`.
    grammar: Grammar | None

    def with_grammar(self, definition: str) -> Iterator[Request]:
        return (dataclasses.replace(request, grammar=definition) for request in self.requests)


class InputProcessor:
    """It can be pickled, so that a worker process prepares requests exactly as its router does."""

    def __init__(self, checkpoint: Checkpoint, settings: InputSettings | None = None) -> None:
        settings = settings or InputSettings()
        check_parser_names(settings.tool_call_parser, settings.reasoning_parser)
        self.tokenizer = Tokenizer(checkpoint)
        vocab_size = checkpoint.text_config().get("vocab_size")
        self.vocab_size = vocab_size if type(vocab_size) is int else self.tokenizer.size
        self.sampling_defaults = read_sampling_defaults(checkpoint, settings)
        self._template_variables = settings.template_variables()
        pooler = read_pooler_config(checkpoint)
        self.tasks = tasks_of(checkpoint, pooler)
        self._pooling = PoolingProcessor(checkpoint, self.tokenizer, pooler) if pooler else None
        self._speech = _load_speech_processor(checkpoint, self.tokenizer) if "transcription" in self.tasks else None
        self._images = None if pooler else _load_image_inputs(checkpoint, self.tokenizer, settings)
        if checkpoint.source.processor_overrides() and not self._images:
            raise StartupError(f"{checkpoint.source.model} is served without images. Drop --mm-processor-kwargs.")
        self._decoder_start_token = _read_decoder_start_token(checkpoint)
        chat_template = settings.chat_template
        if self._images and chat_template is None:
            # transformers' processor prefers this file's template to the tokeniser's, which may not know of images.
            chat_template = checkpoint.json("chat_template.json").get("chat_template")
        templates = load_templates(self.tokenizer, chat_template) if "generate" in self.tasks else None
        self._encoder_file = None if templates else find_chat_encoder(checkpoint)
        if self._encoder_file and checkpoint.source.trust_remote_code:
            encoder = ChatEncoder(self.tokenizer, self._encoder_file)
            templates = encoder, encoder
        self._renderer = None
        if templates:
            self._renderer = ChatRenderer(
                *templates, tool_call_parser=settings.tool_call_parser, reasoning_parser=settings.reasoning_parser
            )

    @property
    def takes_media(self) -> bool:
        return bool(self._images or self._speech)

    @property
    def pooling(self) -> PoolingProcessor:
        """Only a model with one of the pooling tasks has this."""
        assert self._pooling
        return self._pooling

    @property
    def speech(self) -> "SpeechProcessor":
        """Only a model with the task of transcription has this."""
        assert self._speech
        return self._speech

    def check_task(self, task: ModelTask) -> None:
        check_task(task, self.tasks)

    @property
    def has_chat_template(self) -> bool:
        return self._renderer is not None

    def encode(
        self, text: str, limits: Limits, *, add_special_tokens: bool = True, may_truncate: bool = False
    ) -> list[int]:
        """With `may_truncate`, a text that is far too long loses its start, since only its end will be used."""
        if not text:
            raise RequestError("The prompt is empty.", "prompt")
        # Tokenising takes time and memory, so text that cannot fit is refused by its length.
        max_tokens = limits.max_encoder_len or limits.context
        if may_truncate:
            text = self.tokenizer.end_of(text, max_tokens)
        elif len(text) > max_tokens * self.tokenizer.longest_token or self.tokenizer.is_far_longer(text, max_tokens):
            raise RequestError(
                f"The maximum context length is {max_tokens} tokens, and the prompt has {len(text)} characters.",
                "prompt",
                code="context_length_exceeded",
            )
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def encode_text(
        self, text: str, limits: Limits, *, add_special_tokens: bool = True, may_truncate: bool = False
    ) -> EnginePrompt:
        token_ids = self.encode(text, limits, add_special_tokens=add_special_tokens, may_truncate=may_truncate)
        may_have_start_token = may_truncate and add_special_tokens and self.tokenizer.num_special_tokens(is_pair=False)
        has_start_token = bool(may_have_start_token) and token_ids[0] in self.tokenizer.special_ids
        return EnginePrompt(array("I", token_ids), has_start_token=has_start_token)

    def render_chat(self, chat: Chat) -> ChatPrompt:
        if self._renderer is None and self._encoder_file:
            raise RequestError(
                f"This model has code in place of a chat template, {self._encoder_file.name}. "
                "Serve it with --trust-remote-code, or give it a template with --chat-template.",
                "messages",
            )
        if self._renderer is None:
            raise RequestError("This model has no chat template. Give it one with --chat-template.", "messages")
        if self._template_variables:
            chat = dataclasses.replace(chat, variables={**self._template_variables, **(chat.variables or {})})
        return self._renderer.render(chat, takes_images=self._images is not None)

    def encode_with_images(
        self,
        text: str,
        images: Sequence[Any],
        limits: Limits,
        *,
        add_special_tokens: bool,
        fetched: Mapping[str, bytes] | None = None,
    ) -> EnginePrompt:
        """The text has the model's marker for each image. It raises `UrlsNeeded` for the URLs that `fetched` lacks."""
        if self._images is None:
            raise RequestError(NO_IMAGES, "prompt")
        encode = partial(self.encode, limits=limits, add_special_tokens=add_special_tokens)
        return EnginePrompt(*self._images.place_images(text, images, fetched or {}, encode))

    def encode_chat(
        self,
        prompt: ChatPrompt,
        limits: Limits,
        *,
        add_special_tokens: bool = False,
        fetched: Mapping[str, bytes] | None = None,
        may_truncate: bool = False,
    ) -> EnginePrompt:
        """Returns the token ids that transformers' `apply_chat_template` gives."""
        if prompt.images:
            if prompt.encode:
                raise RequestError(
                    "This model's tokeniser sanitises control tokens, and so takes no images.", "messages"
                )
            return self.encode_with_images(
                prompt.text, prompt.images, limits, add_special_tokens=add_special_tokens, fetched=fetched
            )
        # This also refuses a prompt that is far too long, before transformers encodes it without a bound.
        may_truncate = may_truncate and not prompt.encode
        token_ids = self.encode(prompt.text, limits, add_special_tokens=add_special_tokens, may_truncate=may_truncate)
        return EnginePrompt(prompt.encode() if prompt.encode else token_ids)

    def grammar(
        self, params: SamplingParams, structure: OutputStructure, param: str = "structured_outputs"
    ) -> Grammar | None:
        """`param` is the request field that `params.structured_outputs` came from, which an error names."""
        grammar = build_grammar(params.structured_outputs, structure, self.tokenizer, param)
        if grammar and params.ignore_eos:
            raise RequestError(f"ignore_eos cannot be used, as {grammar.param} decides where to end.", "ignore_eos")
        return grammar

    def process(
        self,
        prompts: Sequence[EnginePrompt],
        params: SamplingParams,
        limits: Limits,
        *,
        structure: OutputStructure = PLAIN_TEXT,
        grammar_param: str = "structured_outputs",
        priority: int = 0,
        cache_salt: str | None = None,
        tenant: str = "",
        adapter: str = "",
        default_seed: int | None = None,
    ) -> ProcessedInputs:
        """Validates tokenised prompts that share their sampling parameters, and makes a request of each."""
        grammar = self.grammar(params, structure, grammar_param)
        structure = grammar.structure if grammar else structure
        salt = tenant_salt(tenant, cache_salt)
        if params.prompt_logprobs is not None and limits.max_encoder_len:
            raise RequestError("An encoder does not predict its input, so that has no logprobs.", "prompt_logprobs")
        params = self._resolve_shared_params(params, structure, limits)
        default_seed = secrets.randbits(SEED_BITS) if default_seed is None else default_seed
        requests = []
        for index, prompt in enumerate(prompts):
            encoder_prompt, decoder_prompt = self._divide_prompt(_truncate(prompt, params, limits))
            request = Request(
                prompt=decoder_prompt,
                params=self._resolve_params(params, len(decoder_prompt), limits, default_seed + index),
                priority=priority,
                cache_salt=salt,
                adapter=adapter,
                media=prompt.media,
                encoder_prompt=encoder_prompt,
            )
            limits.check(request)
            # An array takes a ninth of a list's memory, but it can only be made of ids that have been checked.
            requests.append(
                dataclasses.replace(
                    request, prompt=array("I", decoder_prompt), encoder_prompt=array("I", encoder_prompt)
                )
            )
        return ProcessedInputs(requests, structure, grammar)

    def _divide_prompt(self, prompt: EnginePrompt) -> tuple[Sequence[int], Sequence[int]]:
        """Returns the tokens of the encoder, which most models lack, and those of the decoder."""
        if self._speech:
            if not (prompt.media and prompt.token_ids):
                raise RequestError("This model needs audio, and a prompt for its decoder.", "prompt")
            return [0] * self._speech.num_positions, prompt.token_ids
        if self._decoder_start_token is None:
            return (), prompt.token_ids
        if not prompt.token_ids:
            raise RequestError("The prompt is empty.", "prompt")
        return prompt.token_ids, [self._decoder_start_token]

    def _resolve_shared_params(
        self, params: SamplingParams, structure: OutputStructure, limits: Limits
    ) -> SamplingParams:
        """Fills in the tokens of the output's end, the bad words and the reasoning, since a node has no tokeniser."""
        stop_token_ids = params.stop_token_ids or ()
        if len(stop_token_ids) > MAX_STOP_TOKENS:
            raise RequestError(f"stop_token_ids has more than the limit of {MAX_STOP_TOKENS}.", "stop_token_ids")
        check_token_ids("stop_token_ids", stop_token_ids, limits.vocab_size)
        eos_token_ids = []
        if not params.ignore_eos:
            eos_token_ids = [token for token in self.tokenizer.eos_token_ids if 0 <= token < limits.vocab_size]
        max_tokens_limit = self.sampling_defaults.max_tokens_limit
        if max_tokens_limit and params.min_tokens > max_tokens_limit:
            raise RequestError(f"min_tokens is above the server's limit of {max_tokens_limit} tokens.", "min_tokens")
        return dataclasses.replace(
            params,
            max_tokens=params.max_tokens and min(params.max_tokens, max_tokens_limit or params.max_tokens),
            stop_token_ids=sorted({*eos_token_ids, *stop_token_ids}),
            bad_words_token_ids=[*(params.bad_words_token_ids or ()), *self._tokenize_bad_words(params.bad_words or ())]
            or None,
            reasoning_limit=find_reasoning_limit(params, structure, self.tokenizer),
        )

    def _tokenize_bad_words(self, words: Sequence[str]) -> list[list[int]]:
        """A word has other tokens after a space than at the start of a text, and both forms are forbidden."""
        texts = [prefix + word.lstrip() for word in words for prefix in ("", " ")]
        distinct = {tuple(self.tokenizer.encode(text, add_special_tokens=False)) for text in texts}
        if sum(map(len, distinct)) > MAX_BAD_WORD_TOKENS:
            raise RequestError(f"bad_words is above the limit of {MAX_BAD_WORD_TOKENS} tokens in all.", "bad_words")
        return [list(token_ids) for token_ids in sorted(distinct) if token_ids]

    def _resolve_params(
        self, params: SamplingParams, num_prompt_tokens: int, limits: Limits, default_seed: int
    ) -> SamplingParams:
        """Fills in the seed and the length, so that every node would give the same output."""
        max_tokens = min(
            limits.default_max_tokens(num_prompt_tokens), self.sampling_defaults.max_tokens or limits.context
        )
        return dataclasses.replace(
            params,
            seed=default_seed if params.seed is None else params.seed,
            max_tokens=params.max_tokens or max(max_tokens, params.min_tokens, 1),
        )


def _truncate(prompt: EnginePrompt, params: SamplingParams, limits: Limits) -> EnginePrompt:
    """Keeps the last `truncate_prompt_tokens` tokens, or with -1 as many as leave room for the output."""
    num_tokens = params.truncate_prompt_tokens
    if num_tokens == -1:
        num_tokens = limits.max_encoder_len or max(limits.context - (params.max_tokens or params.min_tokens or 1), 1)
    if num_tokens is None or len(prompt.token_ids) <= num_tokens:
        return prompt
    if prompt.media:
        raise RequestError("A prompt with images or audio cannot be truncated.", "truncate_prompt_tokens")
    num_start_tokens = int(prompt.has_start_token)
    end = prompt.token_ids[len(prompt.token_ids) - num_tokens + num_start_tokens :]
    return EnginePrompt([*prompt.token_ids[:num_start_tokens], *end])


def tenant_salt(tenant: str, cache_salt: str | None) -> str:
    """Returns a request's `cache_salt`, which keeps each tenant's cached prompts apart."""
    if cache_salt is not None and not (isinstance(cache_salt, str) and 0 < len(cache_salt) <= MAX_SALT_LENGTH):
        raise RequestError(f"cache_salt must be a string of 1 to {MAX_SALT_LENGTH} characters.", "cache_salt")
    return tenant + (cache_salt or "")


def _load_image_inputs(checkpoint: Checkpoint, tokenizer: Tokenizer, settings: InputSettings) -> "ImageInputs | None":
    processor_class = image_processor_class(checkpoint)
    if processor_class is None:
        return None
    from common_engine.frontend.multimodal.image_inputs import ImageInputs

    media_settings = MediaInputSettings(**settings.shared_with(MediaInputSettings))
    return ImageInputs(processor_class(checkpoint), tokenizer, media_settings, config_digest(checkpoint))


def _load_speech_processor(checkpoint: Checkpoint, tokenizer: Tokenizer) -> "SpeechProcessor":
    require_extra("audio", checkpoint.source.model)
    from common_engine.frontend.multimodal.speech import SpeechProcessor

    return SpeechProcessor(checkpoint, tokenizer, config_digest(checkpoint))


def _read_decoder_start_token(checkpoint: Checkpoint) -> int | None:
    """Returns None unless the model's prompt is the text of an encoder."""
    config = checkpoint.json("config.json")
    if config.get("model_type") != "t5":
        return None
    candidates = (
        checkpoint.json("generation_config.json").get("decoder_start_token_id"),
        config.get("decoder_start_token_id"),
    )
    return int(next((token for token in candidates if token is not None), config.get("pad_token_id") or 0))
