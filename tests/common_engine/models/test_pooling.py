"""Embedding models, rerankers and classifiers, against sentence-transformers and transformers."""

import json
import random

import numpy as np
import pytest
import torch
import transformers

from baton import LLM, PoolingParams
from common_engine.support.errors import RequestError, StartupError
from tests.support.encoders import (
    add_pooling,
    embed_in_sentence_transformers,
    save_decoder_embedder,
    save_encoder,
    score_in_sentence_transformers,
)
from tests.support.models import edit_json, random_prompt, save_tiny_model
from tests.support.real_model import EMBEDDING_MODEL, RERANKER, fetch

SMALL = {"kv_cache_size": "4MiB"}
LONG_TEXT = "A relay team passes the baton from runner to runner. " * 80
TEXTS = ["Hello world", "", "  The Quick brown fox\n", "Crème brûlée, 你好 🙂", "a <unk> b [PAD] c", LONG_TEXT]
PAIRS = [("Who passes the baton?", text) for text in TEXTS] + [(LONG_TEXT, "short"), (LONG_TEXT, LONG_TEXT[7:])]
PROMPTS = {"query": "The question: "}
EMBEDDERS = {
    "bert-mean": lambda folder: add_pooling(save_encoder(folder), "mean", prompts=PROMPTS),
    "bert-cls-dense": lambda folder: add_pooling(save_encoder(folder), "cls", dense_size=24, prompts=PROMPTS),
    "bert-unpooled_prompt": lambda folder: add_pooling(
        save_encoder(folder), "mean", include_prompt=False, do_lower_case=True, prompts=PROMPTS
    ),
    "roberta-max": lambda folder: add_pooling(
        save_encoder(folder, "Roberta"), "max", normalizes=False, prompts=PROMPTS
    ),
    "roberta-weighted": lambda folder: add_pooling(save_encoder(folder, "Roberta"), "weightedmean", prompts=PROMPTS),
    "xlm_roberta-sqrt": lambda folder: add_pooling(
        save_encoder(folder, "XLMRoberta"), "mean_sqrt_len_tokens", normalizes=False, prompts=PROMPTS
    ),
    "qwen3": save_decoder_embedder,
}


def embed(llm, prompts, **params):
    results = llm.embed(prompts, pooling_params=PoolingParams(**params), use_tqdm=False)
    return np.array([result.outputs.embedding for result in results])


def score(llm, pairs):
    queries, documents = zip(*pairs, strict=True)
    return [result.outputs.score for result in llm.score(queries, documents, truncate_prompt_tokens=-1, use_tqdm=False)]


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings_match_sentence_transformers(tmp_path, in_references, name):
    llm = LLM(EMBEDDERS[name](tmp_path), **SMALL)
    for prompt_name in (None, "query"):
        expected = in_references(embed_in_sentence_transformers, tmp_path, TEXTS, prompt_name=prompt_name)
        actual = embed(llm, TEXTS, prompt_name=prompt_name, truncate_prompt_tokens=-1)
        assert np.abs(actual - expected).max() < 1e-4


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta"])
def test_scores_match_sentence_transformers(tmp_path, in_references, family):
    llm = LLM(save_encoder(tmp_path, family, num_labels=1), **SMALL)
    assert score(llm, PAIRS) == pytest.approx(in_references(score_in_sentence_transformers, tmp_path, PAIRS), abs=1e-4)


def test_minilm_and_its_reranker_match_sentence_transformers(in_references):
    expected = in_references(embed_in_sentence_transformers, fetch(EMBEDDING_MODEL), TEXTS)
    llm = LLM(EMBEDDING_MODEL, dtype="float32")
    assert np.abs(embed(llm, TEXTS, truncate_prompt_tokens=-1) - expected).max() < 1e-4
    expected = in_references(score_in_sentence_transformers, fetch(RERANKER), PAIRS)
    assert score(LLM(RERANKER, dtype="float32"), PAIRS) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["Bert", "Roberta", "Qwen3"])
def test_probabilities_match_transformers(tmp_path, family):
    if family == "Qwen3":
        save_tiny_model(tmp_path, family=family, head_dim=16, dtype="float32", pad_token_id=2)
        classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3)
        classifier.save_pretrained(tmp_path)
    else:
        save_encoder(tmp_path, family, num_labels=3)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    for result in LLM(tmp_path, **SMALL).classify(
        [random_prompt(1), random_prompt(70), [*random_prompt(31), 2, 2]], use_tqdm=False
    ):
        expected = model(torch.tensor([result.prompt_token_ids])).logits[0].softmax(0)
        assert result.outputs.probs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["bert-mean", "bert-cls-dense", "qwen3"])
def test_an_embedding_is_bit_identical_alone_and_in_any_batch(tmp_path, name, dtype):
    EMBEDDERS[name](tmp_path)
    rng = random.Random(0)
    prompts = [random_prompt(rng.randint(1, 80)) for _ in range(40)]
    alone = LLM(tmp_path, dtype=dtype, threads=1, **SMALL)
    expected = np.concatenate([embed(alone, [prompt]) for prompt in prompts])
    for budget in (19, 4096):
        llm = LLM(tmp_path, dtype=dtype, threads=2, max_num_batched_tokens=budget, max_num_seqs=16, **SMALL)
        for _ in range(2):
            order = rng.sample(range(len(prompts)), len(prompts))
            assert np.array_equal(embed(llm, [prompts[index] for index in order]), expected[order])


@pytest.mark.parametrize("settings", [{"tensor_parallel_size": 2}, {"kernels": "reference"}])
def test_other_kernels_and_shards_agree(tmp_path, settings):
    save_encoder(tmp_path, num_labels=1)
    expected = score(LLM(tmp_path, **SMALL), PAIRS[:4])
    assert score(LLM(tmp_path, **SMALL, **settings), PAIRS[:4]) == pytest.approx(expected, abs=1e-4)


def test_fewer_dimensions_are_the_start_of_the_embedding_at_unit_length(tmp_path):
    llm = LLM(EMBEDDERS["bert-mean"](tmp_path), **SMALL)
    start = embed(llm, "Hello")[0, :8]
    assert embed(llm, "Hello", dimensions=8)[0] == pytest.approx(start / np.linalg.norm(start), abs=1e-6)
    with pytest.raises(RequestError, match="dimensions"):
        embed(llm, "Hello", dimensions=65)


def test_an_input_past_the_limit_of_the_files_is_refused_unless_it_may_be_cut(tmp_path):
    llm = LLM(EMBEDDERS["bert-mean"](tmp_path), **SMALL)
    assert embed(llm, random_prompt(80)).shape == (1, 64)
    for prompt in (LONG_TEXT, random_prompt(81)):
        with pytest.raises(RequestError, match=r"limit of 80 tokens.*truncate_prompt_tokens"):
            embed(llm, prompt)
    [cut] = llm.embed(LONG_TEXT, truncate_prompt_tokens=10, use_tqdm=False)
    assert (len(cut.prompt_token_ids), cut.prompt_token_ids[-1]) == (10, 2)


def test_a_task_that_the_model_lacks_names_those_that_it_has(tmp_path, llm):
    with pytest.raises(RequestError, match=r"lacks the task embed\. It has generate"):
        llm.embed("Hello")
    embedder = LLM(save_encoder(tmp_path), **SMALL)
    for call in (embedder.generate, embedder.classify):
        with pytest.raises(RequestError, match=r"It has embed .* and score"):
            call("Hello")


def test_the_runner_flag_makes_a_decoder_pool_or_generate(tiny_model, tmp_path):
    prompt = random_prompt(30)
    expected = transformers.AutoModel.from_pretrained(tiny_model, dtype=torch.float32)(torch.tensor([prompt]))[0][0, -1]
    actual = embed(LLM(tiny_model, runner="pooling", dtype="float32", **SMALL), prompt)[0]
    assert actual == pytest.approx((expected / expected.norm()).tolist(), abs=1e-4)
    add_pooling(save_tiny_model(tmp_path), "lasttoken")
    assert LLM(tmp_path, runner="generate", **SMALL).generate("Hello", use_tqdm=False)[0].outputs[0].token_ids


def test_files_that_baton_cannot_follow_are_refused_by_name(tmp_path):
    add_pooling(save_encoder(tmp_path), "mean")
    edit_json(tmp_path / "1_Pooling" / "config.json", pooling_mode_cls_token=True)
    with pytest.raises(StartupError, match="the pooling mode cls and mean"):
        LLM(tmp_path)
    modules = json.loads((tmp_path / "modules.json").read_text())
    (tmp_path / "modules.json").write_text(json.dumps([*modules, {"path": "3", "type": "own.LSTM"}]))
    with pytest.raises(StartupError, match="the modules Transformer, Pooling, Normalize, LSTM"):
        LLM(tmp_path)
    edit_json(tmp_path / "sentence_bert_config.json", max_seq_length="80")
    with pytest.raises(StartupError, match=r"max_seq_length.* is '80'"):
        LLM(tmp_path)
    (tmp_path / "modules.json").write_text("[,]")
    with pytest.raises(StartupError, match=r"modules\.json is not a list"):
        LLM(tmp_path)
