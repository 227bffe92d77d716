import pytest
import transformers

from common_engine.errors import RequestError
from common_engine.text.chat import Chat
from common_engine.text.chat_template import ChatTemplate

MESSAGES = [
    {"role": "user", "content": "Hello <b>world</b> 🙂"},
    {"role": "assistant", "content": " Hi.\n"},
    {"role": "user", "content": "Again"},
]


@pytest.mark.parametrize("generation_prompt", [True, False])
def test_a_chat_has_the_ids_of_apply_chat_template(folder, frontend, generation_prompt):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=generation_prompt, return_dict=False)
    text = frontend.render_chat(Chat(messages=MESSAGES, add_generation_prompt=generation_prompt)).text
    assert frontend.tokenizer.encode(text, add_special_tokens=False) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages | tojson }}{{ messages[0] | tojson(indent=2) }}",
        "{% for m in messages %}\n  {% if loop.last %}{% break %}{% endif %}\n{{ m.content | trim }}\n{% endfor %}",
        "{% generation %}{{ eos_token }}{% endgeneration %}{{ tools is none }}{{ strftime_now('%Y') }}",
    ],
)
def test_templates_render_as_in_transformers(tiny_model, source):
    theirs = transformers.AutoTokenizer.from_pretrained(tiny_model)
    expected = theirs.apply_chat_template(MESSAGES, chat_template=source, tokenize=False)
    assert ChatTemplate(source, {"eos_token": "</s>"}).render(MESSAGES, {}) == expected


@pytest.mark.parametrize(
    ("source", "reason"),
    [("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"), ("{{ messages.pop() }}", "unsafe")],
)
def test_a_templates_refusal_is_the_requests_error(source, reason):
    with pytest.raises(RequestError, match=reason):
        ChatTemplate(source, {}).render(MESSAGES, {})
