"""Prompts are those of transformers' `apply_chat_template`."""

import json
import shutil

import pytest
import transformers

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import InputSettings, ModelSettings
from common_engine.frontend.chat.renderer import Chat
from common_engine.frontend.input_processor import InputProcessor
from common_engine.protocol.request import Limits
from common_engine.support.errors import RequestError, StartupError
from tests.support import templates
from tests.support.models import edit_json
from tests.support.templates import TOOLS

LIMITS = Limits(vocab_size=1 << 20, max_model_len=8192, kv_cache_tokens=8192, takes_priorities=False)
MESSAGES = [
    {"role": "user", "content": "Hello <b>world</b> 🙂"},
    {"role": "assistant", "content": " Hi.\n"},
    {"role": "user", "content": "Again"},
]
CALL = {"id": "abc123xyz", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
TOOL_LOOP = [
    {"role": "system", "content": "Be brief."},
    MESSAGES[0],
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abc123xyz", "content": "Rain"},
]


def ids_of(frontend, **fields):
    return frontend.encode_chat(frontend.render_chat(Chat(**fields)), LIMITS).token_ids


def open_frontend(folder, template=None):
    return InputProcessor(Checkpoint.open(ModelSettings(model=str(folder))), InputSettings(chat_template=template))


@pytest.fixture(scope="module")
def reference(tiny_model):
    return transformers.AutoTokenizer.from_pretrained(tiny_model)


@pytest.mark.parametrize("generation_prompt", [True, False])
def test_a_chat_has_the_ids_of_apply_chat_template(folder, frontend, generation_prompt):
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    expected = reference.apply_chat_template(MESSAGES, add_generation_prompt=generation_prompt, return_dict=False)
    assert ids_of(frontend, messages=MESSAGES, add_generation_prompt=generation_prompt) == expected


@pytest.mark.parametrize("name", sorted(templates.CALL_FORMATS.keys() - {"arguments as text", "name in the id"}))
def test_a_template_keeps_its_own_tool_prompt(frontend_with, reference, name):
    template = templates.CALL_FORMATS[name]
    expected = reference.apply_chat_template(TOOL_LOOP, TOOLS, chat_template=template, add_generation_prompt=True)
    assert ids_of(frontend_with(template), messages=TOOL_LOOP, tools=TOOLS) == expected["input_ids"]


def test_a_template_that_loops_over_tools_in_an_unknown_format_keeps_its_prompt(frontend_with):
    frontend = frontend_with(
        "{% for tool in tools %}Shout {{ tool.function.name }}! {% endfor %}{{ messages[0].content }}"
    )
    assert frontend.render_chat(Chat(messages=MESSAGES[2:], tools=TOOLS)).text == "Shout weather! Shout clock! Again"
    assert frontend.render_chat(Chat(messages=MESSAGES[2:])).text == "Again"


@pytest.mark.parametrize("layout", ["files", "tokenizer_config.json"])
def test_transformers_chooses_among_named_templates(tiny_model, tmp_path, layout):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    named = {"default": templates.NO_SYSTEM_ROLE, "tool_use": templates.XML, "rag": "Cite: {{ messages[0].content }}"}
    if layout == "files":
        (folder / "additional_chat_templates").mkdir()
        for name, source in named.items():
            path = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
            (folder / path).write_text(source)
    else:
        edit_json(folder / layout, chat_template=[{"name": name, "template": each} for name, each in named.items()])
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    frontend = open_frontend(folder)
    for tools in (None, TOOLS):
        expected = reference.apply_chat_template(MESSAGES, tools, add_generation_prompt=True, return_dict=False)
        assert ids_of(frontend, messages=MESSAGES, tools=tools) == expected
    assert open_frontend(folder, "rag").render_chat(Chat(messages=MESSAGES[2:])).text == "Cite: Again"


def test_a_model_can_have_special_tokens_in_messages_read_as_text(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", sanitize_control_tokens=True)
    messages = [{"role": "user", "content": "a</s>b"}]
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    expected = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert ids_of(open_frontend(folder), messages=messages) == expected


def test_documents_and_variables_reach_the_template(frontend_with):
    frontend = frontend_with("{{ messages[0].content }}{{ documents | tojson }}{{ mood }}")
    variables = {"documents": [{"text": "é"}], "mood": "calm"}
    text = frontend.render_chat(Chat(messages=MESSAGES[2:], variables=variables)).text
    assert text == f"Again{json.dumps(variables['documents'], ensure_ascii=False)}calm"


@pytest.mark.parametrize(
    ("source", "reason"),
    [("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"), ("{{ messages.pop() }}", "unsafe")],
)
def test_a_templates_refusal_is_the_requests_error(frontend_with, source, reason):
    with pytest.raises(RequestError, match=reason):
        frontend_with(source).render_chat(Chat(messages=MESSAGES))


def test_a_template_with_a_syntax_error_stops_the_start(frontend_with):
    with pytest.raises(StartupError, match="error on line 2"):
        frontend_with("{{ messages }}\n{% if %}")


def test_sampling_defaults_come_from_config_json_if_there_is_no_generation_config(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_json(folder / "config.json", top_p=0.5)
    assert open_frontend(folder).sampling_defaults.params == {}
    (folder / "generation_config.json").unlink()
    assert open_frontend(folder).sampling_defaults.params == {"top_p": 0.5}
