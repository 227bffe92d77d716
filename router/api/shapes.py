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


class CustomTool(TypedDict):
    type: Literal["custom"]
    name: str
    description: NotRequired[str]
    format: NotRequired[dict[str, str]]


class NamespaceTool(TypedDict):
    type: Literal["namespace"]
    name: str
    description: NotRequired[str]
    tools: list[FlatTool | CustomTool]


ResponsesTool = FlatTool | CustomTool | NamespaceTool


class FlatAllowedTools(TypedDict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[ResponsesTool]


FlatToolChoice = Literal["none", "auto", "required"] | FlatTool | CustomTool | FlatAllowedTools


class FunctionCallItem(CalledFunction):
    type: Literal["function_call"]
    call_id: str
    namespace: NotRequired[str]


class CustomCallItem(TypedDict):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: NotRequired[str]
    input: str


class FunctionResultItem(TypedDict):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | list[TextPart]


InputItem = Message | FunctionCallItem | CustomCallItem | FunctionResultItem
