"""The nested parts of a request, for /openapi.json. The text layer checks them, since `LLM` takes them too."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict


class TextPart(TypedDict):
    type: Literal["text", "input_text", "output_text"]
    text: str


class CalledFunction(TypedDict):
    name: str
    arguments: str


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class Message(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None
    reasoning: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]


class Function(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[dict[str, Any]]
    strict: NotRequired[bool]


class Tool(TypedDict):
    type: Literal["function"]
    function: Function


class AllowedTools(TypedDict):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedToolsChoice(TypedDict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolChoice = Literal["none", "auto", "required"] | Tool | AllowedToolsChoice


class StructuredOutputs(TypedDict, total=False):
    json: dict[str, Any] | str
    json_object: bool
    regex: str
    choice: list[str]
    grammar: str


class FlatTool(Function):
    type: Literal["function"]


class FlatAllowedTools(TypedDict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[FlatTool]


FlatToolChoice = Literal["none", "auto", "required"] | FlatTool | FlatAllowedTools


class FunctionCallItem(CalledFunction):
    type: Literal["function_call"]
    call_id: str


class FunctionResultItem(TypedDict):
    type: Literal["function_call_output"]
    call_id: str
    output: str | list[TextPart]


InputItem = Message | FunctionCallItem | FunctionResultItem
