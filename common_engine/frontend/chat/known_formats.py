"""The formats of tool calls and reasoning that are known by a marker or by vLLM's name for their parser.

They are for a template that does not render its model's format, and for a user who overrides it.
"""

# DeepSeek's markers have full-width bars.
# ruff: noqa: RUF001

from dataclasses import replace

from common_engine.frontend.output.parser import OutputFormat
from common_engine.frontend.tools.formats import ParameterFormat, ToolFormat
from common_engine.frontend.tools.markup import CALL_NUMBER

HERMES = ToolFormat(
    openings=('<tool_call>\n{"name": "',),
    name_ends=('", "arguments": ',),
    separator='}\n</tool_call>\n<tool_call>\n{"name": "',
    closing="}\n</tool_call>",
    json_keys=("name", "arguments"),
)
HARMONY = ToolFormat(
    openings=("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions.", " to=functions."),
    name_ends=(
        " <|constrain|>json<|message|>",
        " json<|message|>",
        " code<|message|>",
        "<|message|>",
        "<|channel|>commentary <|constrain|>json<|message|>",
        "<|channel|>commentary json<|message|>",
        "<|channel|>commentary<|message|>",
    ),
    separator=None,
    closing="",
)
_QWEN_CODER = ToolFormat(
    openings=("<tool_call>\n<function=", "<function="),
    name_ends=(">",),
    separator="\n</function>\n</tool_call>\n<tool_call>\n<function=",
    closing="\n</function>\n</tool_call>",
    parameters=ParameterFormat(
        key_start="\n<parameter=",
        value_start=">\n",
        value_end="\n</parameter>",
        string_start=">\n",
        string_end="\n</parameter>",
    ),
)
_GLM = ToolFormat(
    openings=("<tool_call>",),
    name_ends=("",),
    separator="\n</tool_call>\n<tool_call>",
    closing="\n</tool_call>",
    parameters=ParameterFormat(
        key_start="\n<arg_key>",
        value_start="</arg_key>\n<arg_value>",
        value_end="</arg_value>",
        string_start="</arg_key>\n<arg_value>",
        string_end="</arg_value>",
    ),
)
_KIMI = ToolFormat(
    openings=("<|tool_calls_section_begin|><|tool_call_begin|>functions.",),
    name_ends=(f":{CALL_NUMBER}<|tool_call_argument_begin|>",),
    separator="<|tool_call_end|><|tool_call_begin|>functions.",
    closing="<|tool_call_end|><|tool_calls_section_end|>",
)
_PYTHONIC = ToolFormat(
    openings=("[", "<|python_start|>["),
    name_ends=("(",),
    separator="), ",
    closing=")]",
    parameters=ParameterFormat(
        key_start="", value_start="=", value_end="", string_start='="', string_end='"', separator=", "
    ),
)
_LFM = replace(_PYTHONIC, openings=("<|tool_call_start|>[",), closing=")]<|tool_call_end|>")
_LLAMA_JSON = ToolFormat(
    openings=('{"name": "', '<|python_tag|>{"name": "'),
    name_ends=('", "parameters": ',),
    separator='}; {"name": "',
    closing="}",
    json_keys=("name", "parameters"),
)
_GEMMA4 = ToolFormat(
    openings=("<|tool_call>call:",),
    name_ends=("{",),
    separator="}<tool_call|><|tool_call>call:",
    closing="}<tool_call|>",
    parameters=ParameterFormat(
        key_start="", value_start=":", value_end="", string_start=':<|"|>', string_end='<|"|>', separator=","
    ),
)
_DEEPSEEK_V31 = ToolFormat(
    openings=("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>",),
    name_ends=("<｜tool▁sep｜>",),
    separator="<｜tool▁call▁end｜><｜tool▁call▁begin｜>",
    closing="<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
)
_DEEPSEEK_V3 = ToolFormat(
    openings=("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>",),
    name_ends=("\n```json\n",),
    separator="\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    closing="\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
)
_SEED_OSS = ToolFormat(
    openings=("<seed:tool_call>\n<function=", "<function="),
    name_ends=(">",),
    separator="\n</function>\n</seed:tool_call>\n<seed:tool_call>\n<function=",
    closing="\n</function>\n</seed:tool_call>",
    parameters=ParameterFormat(
        key_start="\n<parameter=",
        value_start=">",
        value_end="</parameter>",
        string_start=">",
        string_end="</parameter>",
    ),
)
_FUNCTION_TAG = ToolFormat(
    openings=("<function=",), name_ends=(">",), separator="</function><function=", closing="</function>"
)
_MISTRAL = ToolFormat(openings=("[TOOL_CALLS]",), name_ends=("[ARGS]",), separator="[TOOL_CALLS]", closing="")


def _json_list(tag: str) -> ToolFormat:
    return ToolFormat(
        openings=(tag + '[{"name": "',),
        name_ends=('", "arguments": ',),
        separator='}, {"name": "',
        closing="}]",
        json_keys=("name", "arguments"),
    )


def _invoke_tags(block: str, prefix: str = "", *, marks_strings: bool = False) -> ToolFormat:
    """Returns a format with an `invoke` tag for each call, all within one `block` tag."""
    invoke = f'<{prefix}invoke name="'
    value_end = f"</{prefix}parameter>"
    return ToolFormat(
        openings=(f"<{prefix}{block}>\n{invoke}", invoke),
        name_ends=('">',),
        separator=f"\n</{prefix}invoke>\n{invoke}",
        closing=f"\n</{prefix}invoke>\n</{prefix}{block}>",
        parameters=ParameterFormat(
            key_start=f'\n<{prefix}parameter name="',
            value_start='" string="false">' if marks_strings else '">',
            value_end=value_end,
            string_start='" string="true">' if marks_strings else '">',
            string_end=value_end,
        ),
    )


# Each key is a marker that identifies its format in a template or a vocabulary. The first that is found counts.
TOOL_FORMATS_BY_MARKER = {
    "<parameter=": _QWEN_CODER,
    "<function=": _FUNCTION_TAG,
    "<arg_key>": _GLM,
    "<|tool_calls_section_begin|>": _KIMI,
    "<|tool_call_start|>": _LFM,
    "<|tool_list_start|>": _LFM,
    "[ARGS]": _MISTRAL,
    "[TOOL_CALLS]": _json_list("[TOOL_CALLS]"),
    "<|tool_call|>": _json_list("<|tool_call|>"),
    "functools[": _json_list("functools"),
    "<tool_call>": HERMES,
    "[func_name1(": _PYTHONIC,
}
# These are the names of vLLM's tool parsers. Some of those read several formats, of which the first is the usual one.
TOOL_FORMATS_BY_PARSER = {
    "deepseek_v3": [_DEEPSEEK_V3],
    "deepseek_v31": [_DEEPSEEK_V31],
    "deepseek_v32": [_invoke_tags("function_calls", "｜DSML｜", marks_strings=True)],
    "deepseek_v4": [_invoke_tags("tool_calls", "｜DSML｜", marks_strings=True)],
    "gemma4": [_GEMMA4],
    "glm45": [_GLM],
    "glm47": [_GLM],
    "granite": [_json_list("<|tool_call|>")],
    "granite4": [HERMES],
    "hermes": [HERMES],
    "kimi_k2": [_KIMI],
    "lfm2": [_LFM],
    "llama3_json": [_LLAMA_JSON],
    "llama4_json": [_LLAMA_JSON],
    "llama4_pythonic": [_PYTHONIC],
    "mimo": [_QWEN_CODER],
    "minimax_m2": [_invoke_tags("minimax:tool_call")],
    "mistral": [_MISTRAL, _json_list("[TOOL_CALLS]")],
    "openai": [HARMONY],
    "phi4_mini_json": [_json_list("functools")],
    "pythonic": [_PYTHONIC],
    "qwen3_coder": [_QWEN_CODER],
    "qwen3_xml": [_QWEN_CODER],
    "seed_oss": [_SEED_OSS],
    "step3p5": [_QWEN_CODER],
}

# In OpenAI's Harmony format, a model may also write to the user before a call, which no template renders.
HARMONY_OUTPUT = OutputFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    content_start="<|channel|>final<|message|>",
    other_markup=(
        "<|channel|>final<|message|>",
        "<|channel|>commentary<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|end|><|start|>assistant",
    ),
)
_THINK = OutputFormat("<think>", "</think>")
_MISTRAL_THINK = OutputFormat("[THINK]", "[/THINK]")
_SEED_THINK = OutputFormat("<seed:think>", "</seed:think>")
_GEMMA4_THOUGHT = OutputFormat("<|channel>thought", "<channel|>")
# The first whose markers are in a template or a vocabulary counts.
KNOWN_OUTPUT_FORMATS = (
    _MISTRAL_THINK,
    _SEED_THINK,
    OutputFormat("◁think▷", "◁/think▷"),
    OutputFormat("<|START_THINKING|>", "<|END_THINKING|>"),
    _GEMMA4_THOUGHT,
    OutputFormat("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", other_markup=("[END FINAL RESPONSE]",)),
    _THINK,
)
# These are the names of vLLM's reasoning parsers.
OUTPUT_FORMATS_BY_PARSER = {
    "deepseek_r1": _THINK,
    "deepseek_v3": _THINK,
    "deepseek_v4": _THINK,
    "gemma4": _GEMMA4_THOUGHT,
    "glm45": _THINK,
    "glm47": _THINK,
    "granite": OutputFormat("Here is my thought process:", "Here is my response:"),
    "kimi_k2": _THINK,
    "mimo": _THINK,
    "minimax_m2": _THINK,
    "mistral": _MISTRAL_THINK,
    "nano_v3": _THINK,
    "nemotron_v3": _THINK,
    "olmo3": _THINK,
    "openai_gptoss": HARMONY_OUTPUT,
    "qwen3": _THINK,
    "seed_oss": _SEED_THINK,
    "step3": _THINK,
    "step3p5": _THINK,
}
