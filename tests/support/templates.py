"""Small chat templates, each with the habits of one family of models."""

_TURN = "<|turn|>{{ m.role }}\n{{ m.content }}"
_END = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
_EACH_CALL = "{% for call in m.tool_calls or [] %}"

HERMES = (
    "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}{% for m in messages %}"
    + _TURN
    + _EACH_CALL
    + "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    + _END
)
LLAMA3 = (
    "{% if tools %}Environment: ipython {{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}"
    + _TURN
    + _EACH_CALL
    + '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }} }{% endfor %}'
    + "</s>{% endfor %}"
    + _END
)
MISTRAL = (
    "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}{% for m in messages %}"
    + _TURN
    + "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('Nine characters') }}{% endif %}"
    + _EACH_CALL
    + "[TOOL_CALLS]{{ call.id }}{{ call.function | tojson }}{% endfor %}{{ m.tool_call_id }}</s>{% endfor %}"
    + _END
)
MISTRAL_ARGS = MISTRAL.replace(
    "{{ call.function | tojson }}", "{{ call.function.name }}[ARGS]{{ call.function.arguments }}"
)
NO_SYSTEM_ROLE = (
    "{% for m in messages %}{% if m.role not in ('user', 'assistant') %}{{ raise_exception('No role') }}{% endif %}"
    + _TURN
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
