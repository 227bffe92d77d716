"""Small chat templates, each with the habits of one family of models."""

_MESSAGE = "<|turn|>{{ m.role }}\n{{ m.content }}"
_END = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
_EACH_CALL = "{% for call in m.tool_calls or [] %}"

HERMES = (
    "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}{% for m in messages %}"
    + _MESSAGE
    + _EACH_CALL
    + "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    + _END
)
LLAMA3 = (
    "{% if tools %}Environment: ipython {{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}"
    + _MESSAGE
    + _EACH_CALL
    + '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }} }{% endfor %}'
    + "</s>{% endfor %}"
    + _END
)


def with_calls(call, *, opening="", between="", closing="", message=_MESSAGE):
    """Returns a template that shows its tools. In `call`, `f` is the function, with its name and arguments."""
    return (
        "{% if tools %}Tools: {{ tools | tojson }}{% endif %}{% for m in messages %}"
        + message
        + ("{% if m.tool_calls %}" + opening + _EACH_CALL + "{% set f = call.function %}" + call)
        + ("{% if not loop.last %}" + between + "{% endif %}{% endfor %}" + closing + "{% endif %}</s>{% endfor %}")
        + _END
    )


def _each_argument(text, between=""):
    """Returns a loop over the arguments. In `text`, `plain` is a string as it is, and any other value as JSON."""
    plain = "{% set plain = value if value is string else value | tojson %}"
    loop = "{% for key, value in f.arguments.items() %}"
    return loop + plain + text + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}"


_SHORT_IDS = "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('Nine') }}{% endif %}"
_JSON = "{{ f.arguments | tojson }}"
MISTRAL = with_calls(
    '{{ (f | tojson)[:-1] }}, "id": "{{ call.id }}"}',
    opening="[TOOL_CALLS][",
    between=", ",
    closing="]",
    message=_MESSAGE + _SHORT_IDS,
)
MISTRAL_ARGS = with_calls("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]" + _JSON, message=_MESSAGE + _SHORT_IDS)
XML = with_calls(
    "<tool_call>\n<function={{ f.name }}>{{ '\\n' }}"
    + _each_argument("<parameter={{ key }}>\n{{ plain }}\n</parameter>\n")
    + "</function>\n</tool_call>",
    between="{{ '\\n' }}",
)
KEY_AND_VALUE_TAGS = with_calls(
    "<tool_call>{{ f.name }}" + _each_argument("<k>{{ key }}</k><v>{{ plain }}</v>") + "</tool_call>"
)
TYPED_ATTRIBUTES = with_calls(
    '<use tool="{{ f.name }}">'
    + _each_argument('<arg name="{{ key }}" text="{{ (value is string) | lower }}">{{ plain }}</arg>')
    + "</use>",
    opening="<uses>",
    closing="</uses>",
)
NAME_IN_THE_ID = with_calls("<|do|>{{ call.id }}<|with|>" + _JSON + "<|done|>", opening="<|calls|>")
ARGUMENTS_AS_TEXT = with_calls("<|do|>{{ f.name + '\\n```json\\n' + f.arguments }}\n```<|done|>")
PYTHONIC = with_calls(
    "{{ f.name }}(" + _each_argument("{{ key }}={{ ([value] | string)[1:-1] }}", ", ") + ")",
    opening="[",
    between=", ",
    closing="]",
)
TAGS_AS_QUOTES = with_calls(
    "<|do|>call:{{ f.name }}{{ '{' }}"
    + _each_argument("{{ key }}:{{ '<q>' + value + '<q>' if value is string else plain }}", ",")
    + "}<|done|>"
)
CHANNELS = (
    "{% if tools %}Tools: {{ tools | tojson }}{% endif %}{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.reasoning %}<|channel|>analysis<|message|>{{ m.reasoning }}<|end|><|start|>assistant{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + _JSON + "</s>"
    "{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}</s>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
CALL_FORMATS = {
    "hermes": HERMES,
    "llama 3": LLAMA3,
    "mistral": MISTRAL,
    "mistral args": MISTRAL_ARGS,
    "xml": XML,
    "key and value tags": KEY_AND_VALUE_TAGS,
    "typed attributes": TYPED_ATTRIBUTES,
    "name in the id": NAME_IN_THE_ID,
    "arguments as text": ARGUMENTS_AS_TEXT,
    "pythonic": PYTHONIC,
    "tags as quotes": TAGS_AS_QUOTES,
    "channels": CHANNELS,
}
NO_SYSTEM_ROLE = (
    "{% for m in messages %}{% if m.role not in ('user', 'assistant') %}{{ raise_exception('No role') }}{% endif %}"
    + _MESSAGE
    + "</s>{% endfor %}"
    + _END
)
THINKING = HERMES + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif open %}<think>\n{% endif %}"

WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]},
}
CLOCK = {"name": "clock", "description": "The time."}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]
