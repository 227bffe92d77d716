"""Validates a request's `tools` and `tool_choice`, which have the form of OpenAI's chat API."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from common_engine.frontend.json_limits import checked_json
from common_engine.frontend.tools.formats import ToolFormat
from common_engine.support.errors import RequestError, brief

MAX_TOOLS = 512
MAX_TOOLS_CHARACTERS = 1 << 20
TOOL_NAME = r"[\w.:-]{1,128}"
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_KEYWORDS_THAT_ADD_ARGUMENTS = (
    "properties",
    "required",
    "patternProperties",
    "propertyNames",
    "unevaluatedProperties",
    "minProperties",
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "const",
    "enum",
)


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]
    strict: bool
    place: str  # An error message names the parameters by this path in the request.


@dataclass(frozen=True)
class ToolUse:
    """The tool calls that a request allows or requires."""

    format: ToolFormat
    tools: Mapping[str, Tool]
    required: bool
    parallel: bool
    has_grammar: bool  # If this is true, a grammar restricts the calls to these tools and their schemas.


def read_tool_use(definitions: Any, choice: Any, parallel: bool, format: ToolFormat) -> ToolUse | None:
    """Validates `tools` and `tool_choice`. Returns None if the model may call no tool."""
    tools = _read_tools(definitions or [])
    mode, names = _read_choice("auto" if choice is None else choice)
    for name in names or ():
        if name not in tools:
            raise RequestError(f"tool_choice names {brief(name)}, which is not in tools.", "tool_choice")
    allowed = tools if names is None else {name: tools[name] for name in names}
    if mode == "required" and not allowed:
        raise RequestError("tool_choice requires a call, but there are no tools to call.", "tool_choice")
    if mode == "none" or not allowed:
        return None
    needs_grammar = mode != "auto" or len(allowed) < len(tools) or any(tool.strict for tool in allowed.values())
    return ToolUse(
        format, allowed, required=mode != "auto", parallel=parallel and mode != "named", has_grammar=needs_grammar
    )


def _read_tools(definitions: Any) -> dict[str, Tool]:
    if not isinstance(definitions, list) or len(definitions) > MAX_TOOLS:
        raise RequestError(f"tools must be a list, within the limit of {MAX_TOOLS} tools.", "tools")
    checked_json(definitions, "tools", MAX_TOOLS_CHARACTERS)
    tools: dict[str, Tool] = {}
    for index, definition in enumerate(definitions):
        tool = _read_tool(definition, f"tools[{index}]")
        if tool.name in tools:
            raise RequestError(f"tools has two functions named {tool.name!r}.", f"tools[{index}]")
        tools[tool.name] = tool
    return tools


def _read_tool(definition: Any, where: str) -> Tool:
    function = _function_of(definition)
    if function is None:
        raise RequestError(f"{where} must be a tool of type function. No other type is supported.", where)
    name = function.get("name")
    parameters = function.get("parameters")
    if not isinstance(name, str) or not re.fullmatch(TOOL_NAME, name, re.ASCII):
        raise RequestError(f"{where} needs a name of 1 to 128 letters, digits and _.:- but has {brief(name)}.", where)
    if parameters is None:
        parameters = {}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise RequestError(f"The parameters of {where} must be a JSON Schema of type object.", where)
    if _lists_no_arguments(parameters):
        parameters = _NO_ARGUMENTS
    return Tool(
        name,
        {"type": "object", **parameters},
        strict=function.get("strict") is True,
        place=f"{where}.function.parameters",
    )


def _lists_no_arguments(parameters: dict[str, Any]) -> bool:
    """An empty schema or empty `properties` allow any key, but a tool's author means that it takes no arguments."""
    is_free_form = bool(parameters) and "properties" not in parameters
    if is_free_form or parameters.get("additionalProperties", False) is not False:
        return False
    return not any(parameters.get(keyword) for keyword in _KEYWORDS_THAT_ADD_ARGUMENTS)


def _read_choice(choice: Any) -> tuple[str, list[str] | None]:
    """Returns the mode, and the names of the tools to which the choice is narrowed, if it is."""
    if choice in ("none", "auto", "required"):
        return choice, None
    name = _name_of(choice)
    if name is not None:
        return "named", [name]
    allowed = choice.get("allowed_tools") if isinstance(choice, dict) else None
    if isinstance(allowed, dict) and allowed.get("mode") in ("auto", "required"):
        listed = allowed.get("tools")
        if isinstance(listed, list) and all(_name_of(tool) for tool in listed):
            return allowed["mode"], [tool["function"]["name"] for tool in listed]
    raise RequestError("tool_choice must be none, auto, required, a named function or allowed_tools.", "tool_choice")


def _function_of(value: Any) -> dict[str, Any] | None:
    if not isinstance(value, dict) or value.get("type", "function") != "function":
        return None
    function = value.get("function")
    return function if isinstance(function, dict) else None


def _name_of(value: Any) -> str | None:
    name = (_function_of(value) or {}).get("name")
    return name if isinstance(name, str) else None
