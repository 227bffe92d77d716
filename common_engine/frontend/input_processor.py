"""Turns what a user sends into engine requests. The router and `LLM` both prepare every request here."""

import dataclasses
import secrets
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import ChatTemplateSettings
from common_engine.frontend.chat.encoder import ChatEncoder, find_chat_encoder
from common_engine.frontend.chat.format_detection import check_parser_names
from common_engine.frontend.chat.renderer import Chat, ChatPrompt, ChatRenderer
from common_engine.frontend.chat.template import load_templates
from common_engine.frontend.grammar.builder import Grammar, build_grammar
from common_engine.frontend.output.choice import PLAIN_TEXT
from common_engine.frontend.output.parser import OutputStructure
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Limits, Request, check_token_ids
from common_engine.support.errors import RequestError, StartupError

MAX_SALT_LENGTH = 1024
MAX_STOP_TOKENS = 1024
_GENERATION_CONFIG_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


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

    def __init__(
        self,
        checkpoint: Checkpoint,
        chat_template: str | None = None,
        *,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        check_parser_names(tool_call_parser, reasoning_parser)
        self.tokenizer = Tokenizer(checkpoint)
        vocab_size = checkpoint.text_config().get("vocab_size")
        self.vocab_size = vocab_size if type(vocab_size) is int else self.tokenizer.size
        self.sampling_defaults = _read_sampling_defaults(checkpoint)
        self.default_max_tokens: int | None = self.sampling_defaults.get("max_tokens")
        if self.default_max_tokens:
            # `process` applies this default, since unlike a request's own value it must give way to the context length.
            self.sampling_defaults["max_tokens"] = None
        templates = load_templates(self.tokenizer, chat_template)
        self._encoder_file = None if templates else find_chat_encoder(checkpoint)
        if self._encoder_file and checkpoint.source.trust_remote_code:
            encoder = ChatEncoder(self.tokenizer, self._encoder_file)
            templates = encoder, encoder
        self._renderer = None
        if templates:
            self._renderer = ChatRenderer(
                *templates, tool_call_parser=tool_call_parser, reasoning_parser=reasoning_parser
            )

    @classmethod
    def of(cls, checkpoint: Checkpoint, settings: ChatTemplateSettings) -> "InputProcessor":
        return cls(
            checkpoint,
            settings.chat_template,
            tool_call_parser=settings.tool_call_parser,
            reasoning_parser=settings.reasoning_parser,
        )

    @property
    def has_chat_template(self) -> bool:
        return self._renderer is not None

    def encode(self, text: str, limits: Limits, *, add_special_tokens: bool = True) -> list[int]:
        if not text:
            raise RequestError("The prompt is empty.", "prompt")
        # Tokenising takes time and memory, so text that cannot fit is refused by its length.
        max_characters = limits.context * self.tokenizer.longest_token
        if len(text) > max_characters or self.tokenizer.is_far_longer(text, limits.context):
            raise RequestError(
                f"The maximum context length is {limits.context} tokens, and the prompt has {len(text)} characters.",
                "prompt",
                code="context_length_exceeded",
            )
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def render_chat(self, chat: Chat) -> ChatPrompt:
        if self._renderer is None and self._encoder_file:
            raise RequestError(
                f"This model has code in place of a chat template, {self._encoder_file.name}. "
                "Serve it with --trust-remote-code, or give it a template with --chat-template.",
                "messages",
            )
        if self._renderer is None:
            raise RequestError("This model has no chat template. Give it one with --chat-template.", "messages")
        return self._renderer.render(chat)

    def encode_chat(self, prompt: ChatPrompt, limits: Limits, *, add_special_tokens: bool = False) -> list[int]:
        """Returns the token ids that transformers' `apply_chat_template` gives."""
        # This also refuses a prompt that is far too long, before transformers encodes it without a bound.
        token_ids = self.encode(prompt.text, limits, add_special_tokens=add_special_tokens)
        return prompt.encode() if prompt.encode else token_ids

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
        prompts: Sequence[Sequence[int]],
        params: SamplingParams,
        limits: Limits,
        *,
        structure: OutputStructure = PLAIN_TEXT,
        grammar_param: str = "structured_outputs",
        priority: int = 0,
        cache_salt: str | None = None,
        tenant: str = "",
        adapter: str = "",
    ) -> ProcessedInputs:
        """Validates tokenised prompts that share their sampling parameters, and makes a request of each."""
        grammar = self.grammar(params, structure, grammar_param)
        if cache_salt is not None and not (isinstance(cache_salt, str) and 0 < len(cache_salt) <= MAX_SALT_LENGTH):
            raise RequestError(f"cache_salt must be a string of 1 to {MAX_SALT_LENGTH} characters.", "cache_salt")
        requests = []
        for prompt in prompts:
            request = Request(
                prompt=prompt,
                params=self._resolve_params(params, len(prompt), limits),
                priority=priority,
                cache_salt=tenant + (cache_salt or ""),
                adapter=adapter,
            )
            limits.check(request)
            # An array takes a ninth of a list's memory, but it can only be made of ids that have been checked.
            requests.append(dataclasses.replace(request, prompt=array("I", prompt)))
        return ProcessedInputs(requests, grammar.structure if grammar else structure, grammar)

    def _resolve_params(self, params: SamplingParams, num_prompt_tokens: int, limits: Limits) -> SamplingParams:
        """Fills in the seed, the length and the stop tokens, so that every node would give the same output."""
        stop_token_ids = params.stop_token_ids or ()
        if len(stop_token_ids) > MAX_STOP_TOKENS:
            raise RequestError(f"stop_token_ids has more than the limit of {MAX_STOP_TOKENS}.", "stop_token_ids")
        check_token_ids("stop_token_ids", stop_token_ids, limits.vocab_size)
        eos_token_ids = []
        if not params.ignore_eos:
            eos_token_ids = [token for token in self.tokenizer.eos_token_ids if 0 <= token < limits.vocab_size]
        max_tokens = min(limits.default_max_tokens(num_prompt_tokens), self.default_max_tokens or limits.context)
        return dataclasses.replace(
            params,
            seed=secrets.randbits(63) if params.seed is None else params.seed,
            max_tokens=params.max_tokens or max(max_tokens, params.min_tokens, 1),
            stop_token_ids=sorted({*eos_token_ids, *stop_token_ids}),
        )


def _read_sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    # transformers reads these from config.json if the model has no generation_config.json.
    file = "generation_config.json" if (checkpoint.folder / "generation_config.json").is_file() else "config.json"
    config = checkpoint.json(file)
    defaults = {name: config[name] for name in _GENERATION_CONFIG_FIELDS if config.get(name) is not None}
    if config.get("max_new_tokens") is not None:
        defaults["max_tokens"] = config["max_new_tokens"]
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise StartupError(f"Fix the model's {file}: {error}") from None
    return defaults
