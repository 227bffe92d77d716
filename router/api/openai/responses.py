"""POST /v1/responses. Each request, with the stored turns before it, is turned into the chat that it amounts to."""

import json
import secrets
from typing import Annotated, Any, ClassVar, Literal, NotRequired

from pydantic import BaseModel, BeforeValidator, Discriminator, Field, SkipValidation, Tag
from typing_extensions import TypedDict

from common_engine.frontend.chat.messages import (
    EMPTY_AS_NONE,
    KEEP_INPUT,
    MAX_MESSAGES,
    Content,
    ContentWithImages,
    Message,
    content_text,
    images_of,
    plain_message,
)
from common_engine.frontend.chat.renderer import Chat
from common_engine.frontend.json_limits import checked_json
from common_engine.frontend.tools.definitions import MAX_TOOLS_CHARACTERS
from common_engine.protocol.params import MAX_LOGPROBS, SamplingParams
from common_engine.support.errors import RequestError
from router.api.conversation import VERSION_TAG_LENGTH, Conversation
from router.api.interface import ConversationNotLoaded, Json, PreparedRequest, UnsupportedFields
from router.api.lazy_json import RawJson
from router.api.openai.protocol import FAIL_FAST, FormatType, GenerationBody, SchemaFormat, TemplateFields
from router.api.openai.responses_reply import ResponsesReply
from router.api.openai.responses_tools import ResponsesTool, ResponsesToolChoice, ResponsesTools, function_name
from router.api.served_models import ServedModel


class MessageItem(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[ContentWithImages | None]  # Only the assistant's message may lack it.


class ReasoningItem(TypedDict):
    type: Literal["reasoning"]
    content: NotRequired[Annotated[Content | None, EMPTY_AS_NONE]]


class _CallFields(TypedDict):
    name: str
    namespace: NotRequired[Any]
    call_id: NotRequired[Any]


class FunctionCallItem(_CallFields):
    type: Literal["function_call"]
    arguments: NotRequired[Annotated[Any, Field(description="A JSON object, or its text.")]]


class CustomToolCallItem(_CallFields):
    type: Literal["custom_tool_call"]
    input: Content


class CallOutputItem(TypedDict):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: NotRequired[str | None]
    output: ContentWithImages


def _item_type(item: Any) -> str:
    """An item without a type is a message."""
    item_type = item.get("type") if isinstance(item, dict) else None
    return str(item_type) if item_type else "message"


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[CustomToolCallItem, Tag("custom_tool_call")]
    | Annotated[CallOutputItem, Tag("function_call_output")]
    | Annotated[CallOutputItem, Tag("custom_tool_call_output")],
    Discriminator(_item_type),
]
InputItems = Annotated[list[InputItem], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class TextFormat(SchemaFormat):
    type: FormatType


class TextOptions(BaseModel):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(BaseModel):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    mode: Literal["standard"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


def _check_metadata(value: Any) -> Any:
    """Stops at the first wrong entry. pydantic would make an error of each, unless it is 2.14 or later."""
    if isinstance(value, dict) and not all(isinstance(text, str) for text in value.values()):
        raise ValueError("its values must be strings")
    return value


class ResponsesBody(GenerationBody, TemplateFields):
    format_param: ClassVar[str] = "text.format"
    unsupported: ClassVar[UnsupportedFields] = {
        **GenerationBody.unsupported,
        **TemplateFields.unsupported,
        "add_generation_prompt": (True,),
        "add_special_tokens": (False,),
        "background": (False,),
        "context_management": ([],),
        "continue_final_message": (False,),
        "conversation": (),
        "enable_response_messages": (False,),
        "include_reasoning": (True,),
        "length_penalty": (1,),
        "use_beam_search": (False,),
        "max_completion_tokens": (),
        "max_tokens": (),
        "n": (1,),
        "previous_input_messages": ([],),
        "prompt": (),
        "prompt_logprobs": (),
        "reasoning_effort": (),
        "response_format": (),
        "return_token_ids": (False,),
        "truncation": ("disabled",),
    }

    input: Annotated[str | InputItems, KEEP_INPUT]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    # `ResponsesTools` checks these two as it converts them, and leaves out the tools that are built into OpenAI's API.
    tools: SkipValidation[list[ResponsesTool] | None] = None
    tool_choice: SkipValidation[ResponsesToolChoice | None] = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: Annotated[list[str], FAIL_FAST] | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    metadata: Annotated[dict[str, str], BeforeValidator(_check_metadata)] | None = None

    @property
    def text_format(self) -> TextFormat:
        return self.text.format if self.text and self.text.format else TextFormat(type="text")

    @property
    def effort(self) -> str | None:
        return self.reasoning.effort if self.reasoning else None

    def format_as_structured_outputs(self) -> Json | None:
        return self.text_format.as_structured_outputs(self.text_format.type, self.format_param)

    @property
    def input_items(self) -> list[Any]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    def find_conversation(self) -> Conversation:
        if self.previous_response_id:
            return Conversation(has_earlier_turns=True, version_tag=self.previous_response_id[-VERSION_TAG_LENGTH:])
        return Conversation.of_messages(self.input_items, self.client_ids)

    def chat(self, tools: ResponsesTools, earlier_items: list[Any]) -> Chat:
        instructions = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages = _to_messages(earlier_items, self.input_items)
        if self.reasoning and self.reasoning.context == "current_turn":
            _drop_earlier_reasoning(messages)
        return Chat(
            messages=instructions + messages,
            tools=tools.functions,
            tool_choice=tools.chat_tool_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls is not False,
            variables=self.template_variables(self.effort),
            stream=bool(self.stream),
        )

    def echoed_fields(self, params: SamplingParams, tools: ResponsesTools) -> Json:
        """Returns the fields in which a response repeats its request."""
        text_format = self.text_format.model_dump(by_alias=True, exclude_none=True, warnings=False)
        if self.text_format.type == "json_schema":
            text_format = {"name": "output"} | text_format
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "previous_response_id": self.previous_response_id,
            "reasoning": {"effort": self.effort, "summary": None},
            "temperature": params.temperature,
            "top_p": params.top_p,
            "text": _as_raw_json({"format": text_format}, "text"),
            "tool_choice": _as_raw_json(self.tool_choice or "auto", "tool_choice"),
            "tools": _as_raw_json(tools.echoed, "tools"),
        }


def prepare_response(body: ResponsesBody, model: ServedModel) -> PreparedRequest | ConversationNotLoaded:
    if body.previous_response_id and model.conversation is None:
        return ConversationNotLoaded(body.previous_response_id)
    earlier_items = [item for line in (model.conversation or b"").splitlines() for item in json.loads(line)]
    input_processor = model.input_processor
    wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
    num_top_logprobs = (body.top_logprobs or 0) if wants_logprobs else None
    params = body.sampling_params(input_processor, logprobs=num_top_logprobs, max_tokens=body.max_output_tokens)
    tools = ResponsesTools(body.tools)
    try:
        prompt = input_processor.render_chat(body.chat(tools, earlier_items))
    except RequestError as error:
        raise tools.with_request_param(error) from None
    engine_prompt = input_processor.encode_chat(
        prompt, model.limits, fetched=model.fetched_media, may_truncate=body.may_truncate
    )
    inputs = body.process(model, [engine_prompt], params, tools.apply_to(prompt.structure))
    is_stored = model.stores_responses and body.store is not False
    reply = ResponsesReply(
        model=model.name_in_reply(body.model),
        version=model.version,
        tokenizer=input_processor.tokenizer,
        echoed_fields=body.echoed_fields(params, tools),
        tool_names=tools.names,
        num_top_logprobs=num_top_logprobs,
        input_to_store=json.dumps(list(map(_stored_item, body.input_items))).encode() if is_stored else None,
    )
    return PreparedRequest(
        model_id=model.id,
        inputs=inputs,
        reply=reply,
        is_streamed=bool(body.stream),
        to_store=reply if is_stored else None,
    )


def _stored_item(item: Any) -> Json:
    """Returns the item as the list of a response's input items shows it."""
    stored: Json = item | {"id": f"item_{secrets.token_hex(16)}", "type": _item_type(item)}
    if stored["type"] == "message" and isinstance(item.get("content"), str):
        part_type = "output_text" if item["role"] == "assistant" else "input_text"
        stored["content"] = [{"type": part_type, "text": item["content"]}]
    return stored


def _as_raw_json(value: Any, param: str) -> RawJson:
    """orjson refuses integers past 64 bits, which a schema may hold, so the value is serialised without it."""
    return RawJson(checked_json(value, param, 2 * MAX_TOOLS_CHARACTERS))


def _to_messages(earlier_items: list[Any], items: list[Any]) -> list[Message]:
    messages: list[Message] = []
    # An error names an item by its index in the request. The earlier ones were checked with their own requests.
    for index, item in enumerate([*earlier_items, *items], start=-len(earlier_items)):
        chat_message = _to_chat_message(item)
        message = plain_message(chat_message, f"input[{index}]")
        if images_of(chat_message.get("content")):
            message["content"] = chat_message["content"]
        if messages and _is_same_message(messages[-1], message):
            messages[-1].setdefault("tool_calls", []).extend(message.get("tool_calls", ()))
            messages[-1]["content"] += message["content"]
        else:
            messages.append(message)
    return messages


def _to_chat_message(item: Any) -> Json:
    item_type = _item_type(item)
    if item_type == "message":
        return {"role": item["role"], "content": item.get("content")}
    if item_type == "reasoning":
        return {"role": "assistant", "reasoning": content_text(item.get("content") or "")}
    if item_type in ("function_call_output", "custom_tool_call_output"):
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item["output"]}
    arguments = {"input": content_text(item["input"])} if item_type == "custom_tool_call" else item.get("arguments")
    function = {"name": function_name(item["name"], item.get("namespace")), "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": item.get("call_id"), "function": function}]}


def _is_same_message(previous: Message, message: Message) -> bool:
    """One message of the assistant comes as several items: its reasoning, its text and each of its calls."""
    are_both_assistant = previous["role"] == message["role"] == "assistant"
    return are_both_assistant and "reasoning" not in message and not (previous["content"] and message["content"])


def _drop_earlier_reasoning(messages: list[Message]) -> None:
    last_user_index = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    for message in messages[:last_user_index]:
        message.pop("reasoning", None)
        message.pop("reasoning_content", None)
