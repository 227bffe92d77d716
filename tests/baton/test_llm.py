import subprocess
import sys

import numpy as np
import pytest
import transformers

from baton import LLM, SamplingParams
from common_engine.support.errors import RequestError

GREEDY = SamplingParams(temperature=0, max_tokens=8)


def test_a_prompt_is_text_ids_or_a_dict(llm):
    (first,) = llm.generate("Hello world", GREEDY, use_tqdm=False)
    ids = first.prompt_token_ids
    forms = [np.array(ids), {"prompt": "Hello world", "cache_salt": "a"}, {"prompt_token_ids": ids}]
    assert [result.outputs for result in llm.generate(forms, GREEDY, use_tqdm=False)] == [first.outputs] * 3
    assert first.prompt == "Hello world"
    assert len(first.outputs[0].token_ids) == 8
    assert first.finished


def test_results_keep_the_order_of_the_prompts_and_progress_is_shown(llm, capsys):
    results = llm.generate(["a", "b", "c"], [SamplingParams(max_tokens=n, ignore_eos=True) for n in (9, 1, 5)])
    assert [(r.prompt, len(r.outputs[0].token_ids)) for r in results] == [("a", 9), ("b", 1), ("c", 5)]
    assert "3/3" in capsys.readouterr().err


def test_chat_adds_no_second_start_token(tiny_sentencepiece_model):
    messages = [{"role": "user", "content": "Hello"}]
    llm = LLM(tiny_sentencepiece_model, kv_cache_size="1MiB")
    reference = transformers.AutoTokenizer.from_pretrained(tiny_sentencepiece_model)
    ids = llm.chat([messages, messages], GREEDY, use_tqdm=False)[1].prompt_token_ids
    assert ids == reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert ids.count(1) == 1
    assert llm.generate("Hello", GREEDY, use_tqdm=False)[0].prompt_token_ids == reference.encode("Hello")


@pytest.mark.parametrize("bad", ["", [], [10**6], {"text": "a"}, None])
def test_one_bad_prompt_refuses_the_batch_and_leaves_the_engine_clean(llm, bad):
    with pytest.raises(RequestError, match="prompt"):
        llm.generate(["fine", bad], use_tqdm=False)
    assert not llm._engine.stats().num_waiting


def test_an_unknown_setting_names_the_nearest(tiny_model):
    with pytest.raises(TypeError, match="max_model_len"):
        LLM(tiny_model, max_model_length=5)


def test_the_nodes_and_the_roofline_need_only_what_comes_with_torch(tiny_model):
    lacking = ["fastapi", "llguidance", "redis", "nixl", "orjson", "uvicorn", "httptools", "opentelemetry"]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({lacking}));"
        "import baton.launcher.engine_node; from baton import LLM; from baton.__main__ import main; main()"
    )
    roofline = ["bench", "roofline", tiny_model, "--load-format", "dummy", "--max-num-seqs", "1"]
    assert subprocess.run([sys.executable, "-c", script, *roofline], timeout=60).returncode == 0
