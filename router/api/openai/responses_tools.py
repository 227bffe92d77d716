"""Converts the tools of /v1/responses to the plain functions that a chat template knows."""

import dataclasses
import json
import re
from typing import Any, Literal, NamedTuple, NotRequired

from typing_extensions import TypedDict

from common_engine.frontend.json_limits import checked_json
from common_engine.frontend.output.parser import OutputStructure
from common_engine.frontend.tools.definitions import MAX_TOOLS_CHARACTERS
from common_engine.support.errors import RequestError, brief
from router.api.interface import Json
from router.api.openai.protocol import FunctionDefinition

# These run on OpenAI's servers, or need a model that was trained for them. Their types may end in a date.
_BUILT_IN = re.compile(
    r"(apply_patch|code_interpreter|computer|computer_use_preview|file_search|image_generation|local_shell|mcp"
    r"|programmatic_tool_calling|shell|tool_search|web_search|web_search_preview)(_\d{4}_\d\d_\d\d)?"
)
_INPUT_START = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# This matches a JSON string's text up to its closing quote, or up to an escape that has not fully arrived.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\["\\/bfnrt]|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}'
    r"|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4})*+"
)


class FunctionTool(FunctionDefinition):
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
    tools: list[FunctionTool | CustomTool]


ResponsesTool = FunctionTool | CustomTool | NamespaceTool


class ResponsesAllowedTools(TypedDict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[ResponsesTool]


ResponsesToolChoice = Literal["none", "auto", "required"] | FunctionTool | CustomTool | ResponsesAllowedTools


class ToolName(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def function_name(name: Any, namespace: Any) -> Any:
    """Returns the name that the model sees. A malformed name is left for the chat renderer to refuse."""
    return f"{namespace}__{name}" if namespace and isinstance(name, str) else name


class ResponsesTools:
    """A custom tool becomes a function of one string, and a namespace its tools. A built-in tool is left out."""

    def __init__(self, tools: Any) -> None:
        self.functions: list[Json] = []  # These have the shape of the chat API's tools.
        self.names: dict[str, ToolName] = {}  # The key is the name that the model sees.
        self._params: list[str] = []  # These say where each function is in the request, such as `tools[1].tools[0]`.
        self._is_strict_by_default = False
        checked_json(tools, "tools", MAX_TOOLS_CHARACTERS)
        self.echoed = self._add_all([] if tools is None else tools, "tools", namespace=None)  # The reply lists these.

    def chat_tool_choice(self, choice: Any) -> Any:
        """Returns `tool_choice` in the shape of the chat API."""
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools" and isinstance(choice.get("tools"), list):
            listed = [
                chosen for tool in choice["tools"] if not _is_built_in(tool) for chosen in self._chosen_functions(tool)
            ]
            return {"allowed_tools": {"mode": choice.get("mode"), "tools": listed}}
        if _is_built_in(choice):
            raise RequestError(
                f"tool_choice asks for {choice['type']}, and there are no built-in tools.", "tool_choice"
            )
        chosen = self._chosen_functions(choice)
        return chosen[0] if len(chosen) == 1 else {"allowed_tools": {"mode": "required", "tools": chosen}}

    def apply_to(self, structure: OutputStructure) -> OutputStructure:
        """Gives each tool its place in the request, and one without `strict` a grammar, as far as its schema allows."""
        use = structure.tool_use
        if use is None:
            return structure
        params = dict(zip(self.names, self._params, strict=True))
        tools = {
            name: dataclasses.replace(tool, place=f"{params[name]}.parameters") for name, tool in use.tools.items()
        }
        use = dataclasses.replace(use, tools=tools, has_grammar=use.has_grammar or self._is_strict_by_default)
        return dataclasses.replace(structure, tool_use=use)

    def with_request_param(self, error: RequestError) -> RequestError:
        """The chat renderer names a function by its index in `functions`, which the client never saw."""
        match = re.fullmatch(r"tools\[(\d+)\]", error.param or "")
        if match is None:
            return error
        param = self._params[int(match[1])]
        return RequestError(str(error).replace(match[0], param), param)

    def _add_all(self, tools: Any, param: str, namespace: Json | None) -> list[Json]:
        if not isinstance(tools, list):
            raise RequestError(f"{param} must be a list.", param)
        kept = ((index, tool) for index, tool in enumerate(tools) if not _is_built_in(tool))
        return [self._add(tool, f"{param}[{index}]", namespace) for index, tool in kept]

    def _add(self, tool: Any, param: str, namespace: Json | None) -> Json:
        """Returns the tool as the reply shows it."""
        tool_type = tool.get("type") if isinstance(tool, dict) else None
        if tool_type not in ("function", "custom") and (tool_type != "namespace" or namespace):
            raise RequestError(f"{param} has the type {brief(tool_type)}, which is not supported.", param)
        _check_flat(tool, param)
        if not (isinstance(tool.get("name"), str) and tool["name"]):
            raise RequestError(f"{param} needs a name.", param)
        if not isinstance(tool.get("description"), str | None):
            raise RequestError(f"The description of {param} must be a string.", param)
        if tool_type == "namespace":
            return {"description": "", **tool, "tools": self._add_all(tool.get("tools"), f"{param}.tools", tool)}

        if tool_type == "custom":
            function, echoed = _custom_function(tool, param)
        else:
            keys = ("name", "description", "parameters", "strict")
            function = {key: value for key, value in tool.items() if key in keys and value is not None}
            echoed = {"parameters": None, "strict": None, **tool}
        name = ToolName(tool["name"], namespace["name"] if namespace else None, tool_type == "custom")
        function["name"] = function_name(name.name, name.namespace)
        # The first tool alone describes the namespace, or a long text would be repeated for each.
        if namespace and namespace.get("description") and tool is namespace["tools"][0]:
            function["description"] = f"{namespace['description']}\n\n{function.get('description', '')}".strip()
        self.functions.append({"type": "function", "function": function})
        self.names[function["name"]] = name
        self._params.append(param)
        if "strict" not in function:
            self._is_strict_by_default = True
        return dict(echoed)

    def _chosen_functions(self, choice: Any) -> list[Any]:
        """Returns the functions that an entry of `tool_choice` names."""
        if not isinstance(choice, dict) or choice.get("type") not in ("function", "custom", "namespace"):
            return [choice]
        _check_flat(choice, "tool_choice")
        wanted = function_name(choice.get("name"), choice.get("namespace"))
        if choice["type"] == "namespace":
            found = [key for key, name in self.names.items() if name.namespace == wanted]
        elif isinstance(wanted, str) and wanted not in self.names:
            found = [key for key, name in self.names.items() if name.name == wanted]
        else:
            found = []
        return [{"type": "function", "function": {"name": name}} for name in found or [wanted]]


class CustomInputParser:
    """Reads a custom tool's input out of the arguments of its function, as they arrive."""

    def __init__(self) -> None:
        self._unread = ""
        self._has_started = False

    def add(self, arguments: str) -> str:
        self._unread += arguments
        if not self._has_started:
            start = _INPUT_START.match(self._unread)
            if start is None:
                return ""
            self._unread = self._unread[start.end() :]
            self._has_started = True
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))


def _is_built_in(tool: Any) -> bool:
    tool_type = tool.get("type") if isinstance(tool, dict) else None
    return isinstance(tool_type, str) and bool(_BUILT_IN.fullmatch(tool_type))


def _check_flat(tool: Json, param: str) -> None:
    if tool["type"] in tool and tool["type"] != "namespace":
        message = f"On this route, a tool's name and other fields go beside `type`, with no `{tool['type']}`."
        raise RequestError(message, param)


def _custom_function(tool: Json, param: str) -> tuple[Json, Json]:
    """Returns the function for a custom tool, and the tool as the reply shows it."""
    function = {key: tool[key] for key in ("name", "description") if tool.get(key)}
    input_schema: Json = {"type": "string"}
    echoed = tool
    match tool.get("format"):
        case None | {"type": "text"}:
            pass
        case {"type": "grammar", "syntax": "regex", "definition": str(regex)}:
            input_schema["pattern"] = f"^(?:{regex})$"
            function["strict"] = True  # Otherwise a regex that cannot be enforced would be ignored.
        case {"type": "grammar", "syntax": "lark", "definition": str(grammar)}:
            # It cannot be enforced within a JSON string. The model is told it, and the reply shows plain text.
            input_schema["description"] = f"Text that follows this Lark grammar:\n{grammar}"
            echoed = tool | {"format": {"type": "text"}}
        case _:
            raise RequestError(f"The format of {param} must be text, or a grammar in regex or lark syntax.", param)
    function["parameters"] = {"type": "object", "properties": {"input": input_schema}, "required": ["input"]}
    return function, echoed
