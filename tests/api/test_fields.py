"""No field of OpenAI's or vLLM's that changes a result is ignored."""

import json
import shutil
from pathlib import Path

import pytest

from baton import LLM
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import InputSettings, ModelSettings
from common_engine.frontend.input_processor import InputProcessor
from common_engine.protocol.request import Limits
from common_engine.support.errors import StartupError
from router.api.openai.chat import ChatBody
from router.api.openai.completions import CompletionBody
from router.api.openai.responses import ResponsesBody
from router.api.openai.routes import DIALECT
from router.api.served_models import ServedModel, ServedModels
from tests.support import openai_schema
from tests.support.models import edit_json, random_prompt
from tests.support.results import generate, undisturbed

MESSAGES = [{"role": "user", "content": "Hello"}]
ROUTES = [
    {"path": "/v1/completions", "prompt": "Hello", "max_tokens": 1},
    {"path": "/v1/chat/completions", "messages": MESSAGES, "max_tokens": 1},
    {"path": "/v1/responses", "input": "Hello", "max_output_tokens": 1},
]
# Each field has a value that asks for something, and one that does not.
VLLM_FIELDS = {
    "kv_transfer_params": ({"do_remote_decode": True}, {}),
    "logprob_token_ids": ([5], []),
    "repetition_detection": ({"max_pattern_size": 2, "min_count": 2}, {"max_pattern_size": 0}),
    "return_prompt_text": (True, False),
    "return_tokens_as_token_ids": (True, False),
    "truncation_side": ("right", "left"),
    "vllm_xargs": ({"a": 1}, {}),
}
# These concern OpenAI's billing, caches, records and built-in tools.
WITHOUT_EFFECT = {
    "max_tool_calls",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "stream_options",
    "user",
}


@pytest.mark.parametrize("body", ROUTES, ids=lambda body: body["path"])
def test_an_unsupported_field_is_refused_only_if_it_asks_for_something(api, body):
    for name, (value, _) in VLLM_FIELDS.items():
        error = api.post(**body, **{name: value}).json()["error"]
        assert error["param"] == name
        assert error["code"] == "unsupported_parameter"
    assert api.post(**body, **{name: harmless for name, (_, harmless) in VLLM_FIELDS.items()}).status_code == 200


@pytest.mark.skipif(not openai_schema.SCHEMA_FILE, reason="OPENAI_OPENAPI_JSON is not set")
def test_each_of_openais_fields_is_read_or_refused_or_has_no_effect():
    schemas = json.loads(Path(openai_schema.SCHEMA_FILE).read_bytes())["components"]["schemas"]

    def fields(schema):
        if "$ref" in schema:
            return fields(schemas[schema["$ref"].rpartition("/")[2]])
        return set(schema.get("properties", ())).union(*map(fields, schema.get("allOf", ())))

    bodies = {"CompletionRequest": CompletionBody, "ChatCompletionRequest": ChatBody, "Response": ResponsesBody}
    for name, body in bodies.items():
        assert fields(schemas[f"Create{name}"]) - {*body.model_fields, *body.unsupported} <= WITHOUT_EFFECT


@pytest.fixture(scope="module")
def brief_model(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("brief") / "model")
    edit_json(folder / "generation_config.json", max_new_tokens=5, do_sample=False)
    return folder


@pytest.mark.parametrize(
    ("path", "body", "max_tokens"),
    [
        ("/v1/completions", {"prompt": "Hello"}, 5),
        ("/v1/completions", {"prompt": "Hello", "max_tokens": 9}, 9),
        ("/v1/completions", {"prompt": "Hello", "min_tokens": 7}, 7),
        ("/v1/completions", {"prompt": [5] * 62}, 2),
        ("/v1/chat/completions", {"messages": MESSAGES}, 5),
        ("/v1/responses", {"input": "Hello"}, 5),
    ],
)
def test_max_new_tokens_is_the_default_of_max_tokens(brief_model, path, body, max_tokens):
    model = ServedModel(
        id="tiny",
        names=["tiny"],
        root="tiny",
        input_processor=InputProcessor(Checkpoint.open(ModelSettings(model=str(brief_model)))),
        adapters={},
        current_limits=Limits(vocab_size=520, max_model_len=64, kv_cache_tokens=1024, takes_priorities=False),
        tenant="",
        queue_room=1,
    )
    (route,) = (route for route in DIALECT.post_routes if route.path == path)
    (request,) = route.run(json.dumps(body).encode(), "application/json", ServedModels([model])).inputs.requests
    assert request.params.max_tokens == max_tokens
    assert request.params.temperature == 1


def test_max_new_tokens_is_the_default_of_llm_too(brief_model):
    (result,) = LLM(brief_model, kv_cache_size="4MiB").generate("Hello", use_tqdm=False)
    assert len(result.outputs[0].token_ids) == 5


@pytest.mark.parametrize("placement", ["local", "remote"])
def test_token_masks_reach_the_node(api, llm, placement):
    allowed = llm.get_tokenizer().encode("qzj", add_special_tokens=False)
    params = {"allowed_token_ids": allowed, "bad_words": ["qz"], "seed": 1, "max_tokens": 50}
    prompt = random_prompt(40)
    assert api.generate(prompt, placement=placement, **params) == undisturbed(llm, prompt, **params)


def test_a_truncated_prompt_keeps_its_end(api, llm):
    text = "Far too long. " * 30_000 + "The end."
    ending = llm.get_tokenizer().encode(text[-1000:])[-5:]
    fields = {"max_tokens": 1, "return_token_ids": True}
    for prompt in (text, [7] * 20_000 + ending):
        (choice,) = api.complete(prompt, truncate_prompt_tokens=5, echo=True, **fields)["choices"]
        assert choice["prompt_token_ids"] == ending
        assert choice["text"].startswith(llm.get_tokenizer().decode(ending))
    whole = api.chat("Hello", **fields)["prompt_token_ids"]
    assert api.chat(text, truncate_prompt_tokens=3, **fields)["prompt_token_ids"] == whole[-3:]
    context = api.http.get("/v1/models").json()["data"][0]["max_model_len"]
    assert api.complete(text, truncate_prompt_tokens=-1, max_tokens=2)["usage"]["prompt_tokens"] == context - 2
    assert generate(llm, text, truncate_prompt_tokens=5).prompt_token_ids == ending


def test_the_operator_chooses_the_sampling_defaults(brief_model, tmp_path):
    def defaults(**settings):
        return InputProcessor(
            Checkpoint.open(ModelSettings(model=str(brief_model))), InputSettings(**settings)
        ).sampling_defaults

    assert defaults(generation_config="vllm") == ({}, None, None)
    assert defaults(override_generation_config='{"top_p": 0.5}') == ({"top_p": 0.5, "max_tokens": None}, 5, None)
    (tmp_path / "generation_config.json").write_text('{"top_k": 3, "bos_token_id": 1}', encoding="utf-8-sig")
    assert defaults(generation_config=str(tmp_path)) == ({"top_k": 3}, None, None)
    for settings, message in [
        ({"generation_config": str(tmp_path / "absent")}, "must be auto, vllm or a folder"),
        ({"override_generation_config": '{"top_p": 7}'}, "Fix --override-generation-config: top_p"),
        ({"override_generation_config": '{"num_beams": 2}'}, "cannot set num_beams"),
    ]:
        with pytest.raises(StartupError, match=message):
            defaults(**settings)
    llm = LLM(brief_model, kv_cache_size="1MiB", override_generation_config={"max_new_tokens": 3})
    assert len(generate(llm, "Hello", max_tokens=50, ignore_eos=True).outputs[0].token_ids) == 3


def test_truncation_keeps_the_start_token(tiny_sentencepiece_model):
    llm = LLM(tiny_sentencepiece_model, kv_cache_size="1MiB")
    start, *rest = generate(llm, "Hello world, hello again").prompt_token_ids
    assert generate(llm, "Hello world, hello again", truncate_prompt_tokens=3).prompt_token_ids == [start, *rest[-2:]]
