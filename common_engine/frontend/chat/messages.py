"""The schema of chat messages, and their conversion to the plain form that chat templates expect.

The router shows these same types in /openapi.json. A key that they do not list is passed on to the template.
"""

import contextlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired

from pydantic import (
    BeforeValidator,
    Field,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    StrictStr,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import CoreSchema, core_schema
from typing_extensions import TypedDict

from common_engine.frontend.json_limits import parse_json
from common_engine.frontend.validation import explain_validation_error
from common_engine.support.errors import RequestError

MAX_MESSAGES = 10_000
# Some templates repeat a function's name for every result, which multiplies the size of the prompt.
MAX_NAME_LENGTH = 256
# A message in its plain form: the content is a string, and a tool call's arguments are an object.
Message = dict[str, Any]
# If a message's content came as a list, this key holds the texts of its parts, for templates that join them.
TEXT_PARTS = "text_parts"
# This stands for an image in a message's text, so that images keep their order when messages are merged or rewritten.
# It is half of a surrogate pair, which no valid text holds.
IMAGE_MARK = "\udc00"


def _validate_only(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """pydantic's copy would drop unlisted keys and reorder the rest, and a template may print a message as JSON."""
    validate(value)
    return value


def _refuse_unsupported(value: Any) -> None:
    if value is not None:
        raise ValueError("this field is not supported")


def _with_tool_call_error(source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    message = f"Input should be a call of a function, with a name of at most {MAX_NAME_LENGTH} characters"
    return core_schema.custom_error_schema(handler(source), "tool_call", custom_error_message=message)


# These two annotate a type: the first keeps the value as it was given, and the second reads any empty value as null.
KEEP_INPUT = WrapValidator(_validate_only)
EMPTY_AS_NONE = BeforeValidator(lambda value: value or None)
# A list stops at its first wrong item, since an error for each item could take more memory than the request.
_STRICT_LIST = Field(strict=True, fail_fast=True)
_Unsupported = Annotated[None, BeforeValidator(_refuse_unsupported)]


class TextPart(TypedDict):
    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: StrictStr


class RefusalPart(TypedDict):
    type: Literal["refusal"]
    refusal: StrictStr


class ImageUrl(TypedDict):
    url: StrictStr


class ImagePart(TypedDict):
    type: Literal["image_url", "input_image"]
    image_url: StrictStr | ImageUrl


class PillowImagePart(TypedDict):
    type: Literal["image_pil"]
    image_pil: Annotated[Any, Field(description="One of Pillow's images, which only `LLM` can be given.")]


ContentPart = Annotated[TextPart | RefusalPart, Field(discriminator="type")]
Content = StrictStr | Annotated[list[StrictStr | ContentPart], _STRICT_LIST]
_AnyPart = Annotated[TextPart | RefusalPart | ImagePart | PillowImagePart, Field(discriminator="type")]
ContentWithImages = StrictStr | Annotated[list[StrictStr | _AnyPart], _STRICT_LIST]


class CalledFunction(TypedDict):
    name: Annotated[StrictStr, Field(max_length=MAX_NAME_LENGTH)]
    arguments: NotRequired[Annotated[Any, Field(description="A JSON object, or its text.")]]


class ToolCallParam(TypedDict):
    id: NotRequired[Any]
    function: CalledFunction


ToolCalls = Annotated[list[Annotated[ToolCallParam, GetPydanticSchema(_with_tool_call_error)]], _STRICT_LIST]


class _MessageFields(TypedDict, total=False):
    tool_call_id: StrictStr | None
    audio: _Unsupported
    function_call: _Unsupported


class SystemMessageParam(_MessageFields):
    role: Literal["system", "developer"]
    content: Content


class InputMessageParam(_MessageFields):
    role: Literal["user", "tool"]
    content: ContentWithImages


class AssistantMessageParam(_MessageFields):
    role: Literal["assistant"]
    content: NotRequired[Content | None]
    refusal: NotRequired[Annotated[Any, Field(description="It stands for the content, if there is none.")]]
    reasoning: NotRequired[Annotated[Any, Field(description="It may also be named reasoning_content.")]]
    tool_calls: NotRequired[Annotated[ToolCalls | None, EMPTY_AS_NONE]]


MessageParam = Annotated[SystemMessageParam | InputMessageParam | AssistantMessageParam, Field(discriminator="role")]
Messages = Annotated[list[MessageParam], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True), KEEP_INPUT]

_MESSAGES: TypeAdapter[Any] = TypeAdapter(Messages)
_MESSAGE: TypeAdapter[Any] = TypeAdapter(MessageParam)
_CONTENT: TypeAdapter[Any] = TypeAdapter(Content)


def plain_messages(messages: Any) -> list[Message]:
    """Validates a conversation, and returns it in the plain form."""
    if not isinstance(messages, list | tuple):  # Validation would use up an iterator.
        raise RequestError("messages must be a list.", "messages")
    _validate(_MESSAGES, messages, "messages")
    conversation = []
    for index, message in enumerate(messages):
        plain = _to_plain(message, f"messages[{index}]")
        if isinstance(message.get("content"), list):
            plain[TEXT_PARTS] = [_part_text(part) for part in message["content"]]
        conversation.append(plain)
    return conversation


def plain_message(message: Any, param: str) -> Message:
    """Validates one message, whose place in the request is `param`, and returns it in the plain form."""
    _validate(_MESSAGE, message, param)
    return _to_plain(message, param)


def content_text(content: Any) -> str:
    """Returns the text of a valid `Content`."""
    if isinstance(content, str):
        return content
    return "\n".join(_part_text(part) for part in content)


def images_of(content: Any) -> list[Any]:
    """Returns the URL or the Pillow image of each image part of a valid content."""
    parts = content if isinstance(content, list) else ()
    return [_image_source(part) for part in parts if _is_image(part)]


def _image_source(part: Mapping[str, Any]) -> Any:
    if part["type"] == "image_pil":
        return part["image_pil"]
    url = part["image_url"]
    return url if isinstance(url, str) else url["url"]


def _is_image(part: Any) -> bool:
    return not isinstance(part, str) and part["type"] in ("image_url", "input_image", "image_pil")


def _validate(adapter: TypeAdapter[Any], value: Any, param: str) -> None:
    try:
        adapter.validate_python(value)
    except ValidationError as error:
        raise explain_validation_error(error, value, param) from None


def _to_plain(message: Mapping[str, Any], param: str) -> Message:
    plain = {key: value for key, value in message.items() if value is not None and key != TEXT_PARTS}
    tool_calls = plain.pop("tool_calls", None)
    if plain["role"] == "assistant":
        if "content" not in plain:
            plain["content"] = plain.get("refusal", "")
            _validate(_CONTENT, plain["content"], f"{param}.refusal")
        if tool_calls:
            plain["tool_calls"] = [_plain_tool_call(call) for call in tool_calls]
        if reasoning := plain.get("reasoning") or plain.get("reasoning_content"):
            # A template knows the reasoning by one name or the other.
            plain["reasoning"] = reasoning
            plain["reasoning_content"] = reasoning
    plain["content"] = content_text(plain["content"])
    return plain


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    if _is_image(part):
        return IMAGE_MARK
    text: str = part["refusal" if part["type"] == "refusal" else "text"]
    return text


def _plain_tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        # A client also sends back the invalid JSON that a model wrote, with the error that it caused.
        with contextlib.suppress(RequestError):
            arguments = parse_json(arguments, "arguments")
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"id": str(call.get("id") or ""), "type": "function", "function": function}
