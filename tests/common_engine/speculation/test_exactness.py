"""Speculation changes no bit of any output."""

import itertools
import shutil
from unittest import mock

import pytest
import safetensors.torch
import torch

from baton import LLM, SamplingParams
from common_engine.kernels.cpu.backend import CpuKernels
from common_engine.speculation.ngram import NgramProposer
from common_engine.speculation.proposer import DraftEstimate
from common_engine.speculation.speculator import Speculator
from common_engine.worker.model_runner import ModelRunner
from tests.support.drafters import KINDS, draft_regardless
from tests.support.models import BLOCK_BYTES, random_prompt
from tests.support.results import exact, generate
from tests.support.same_tokens import PARAMS, PROMPTS, outcome, together
from tests.support.workload import request_kinds

# With so few tokens to choose from, an output repeats itself.
NARROW = {"logit_bias": {7: 100, 8: 100, 9: 100}, "max_tokens": 60, "logprobs": 2, "ignore_eos": True}


@pytest.fixture(autouse=True)
def _always_draft(monkeypatch):
    draft_regardless(monkeypatch.setattr)


@pytest.fixture(params=itertools.product(KINDS, ["sync", "async"]), ids="-".join)
def speculating(request, tiny_model, drafters):
    kind, scheduling = request.param

    def new_llm(**settings):
        with mock.patch.object(CpuKernels, "is_async", scheduling == "async"):
            llm = LLM(tiny_model, **{"kv_cache_size": "1MiB"} | drafters[kind] | settings)
        assert llm._engine.config.async_scheduling == (scheduling == "async")
        return llm

    return new_llm


def counts(llm):
    stats = llm._engine.stats()
    assert stats.num_held_blocks == 0
    return stats.num_accepted_draft_tokens, stats.num_draft_tokens


def crowd(llm):
    params = [*PARAMS, SamplingParams(temperature=0, **NARROW), SamplingParams(seed=1, frequency_penalty=0.1, **NARROW)]
    return list(map(outcome, llm.generate([*PROMPTS, [5], [6]], params, use_tqdm=False)))


@pytest.mark.parametrize(
    "settings", [{}, {"num_speculative_tokens": 2, "enforce_eager": True, "max_num_seqs": 2}], ids=str
)
def test_greedy_and_sampled_in_a_crowd_and_then_from_the_cache(speculating, llm, settings):
    engine = speculating(**settings)
    wanted = crowd(llm)
    assert crowd(engine) == wanted == crowd(engine)
    accepted, tried = counts(engine)
    assert 20 < accepted < tried


def test_preempted(speculating, llm):
    engine = speculating(kv_cache_size=24 * BLOCK_BYTES)
    assert crowd(engine) == crowd(llm)
    assert (engine._engine.stats().num_preemptions > 0, counts(engine)[0] > 0) == (True, True)


def test_under_grammars_and_min_tokens(speculating, llm):
    engine = speculating()
    kinds = [fields for make in request_kinds() if "tools" not in (fields := make(seed=1))]
    params = [SamplingParams(logprobs=1, **fields) for fields in kinds]
    prompts = [random_prompt(20) for _ in kinds]
    got, wanted = (list(map(exact, each.generate(prompts, params, use_tqdm=False))) for each in (engine, llm))
    assert (got, counts(engine)[0] > 0) == (wanted, True)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("kind", "split"),
    [
        ("draft", "pipeline_parallel_size"),
        ("eagle", "tensor_parallel_size"),
        ("eagle3", "pipeline_parallel_size"),
        ("medusa", "pipeline_parallel_size"),
    ],
)
def test_with_a_parallel_model(tiny_model, drafters, kind, split):
    params = [SamplingParams(**vars(each) | {"max_tokens": 12}) for each in PARAMS]
    plain, engine = (LLM(tiny_model, kv_cache_size="1MiB", **{split: 2} | own) for own in ({}, drafters[kind]))
    got, wanted = (list(map(outcome, each.generate(PROMPTS, params, use_tqdm=False))) for each in (engine, plain))
    assert (got, counts(engine)[0] > 0) == (wanted, True)


def test_drafts_share_a_step_with_a_prompt(tiny_model, llm, monkeypatch):
    settings = {"speculative": "draft", "speculative_model": str(tiny_model), "max_num_seqs": 2}
    engine = LLM(tiny_model, kv_cache_size="1MiB", **settings)
    steps = []
    after_step = Speculator.after_step
    monkeypatch.setattr(
        Speculator, "after_step", lambda self, step: steps.append(step.chunks) or after_step(self, step)
    )
    # The last prompt starts when the first sequence ends, while the second is still decoding.
    prompts = [random_prompt(length) for length in (4, 4, 40)]
    params = [SamplingParams(seed=1, max_tokens=count, logprobs=1, ignore_eos=True) for count in (3, 60, 3)]
    got, wanted = (list(map(exact, each.generate(prompts, params, use_tqdm=False))) for each in (engine, llm))
    [shared_step] = (chunks for chunks in steps if any(len(chunk.token_ids) == 40 for chunk in chunks))
    assert (got, sum(chunk.num_draft_tokens for chunk in shared_step) > 0) == (wanted, True)


def test_async_scheduling_launches_ahead_until_there_is_something_to_draft(tiny_model, llm, monkeypatch):
    with mock.patch.object(CpuKernels, "is_async", True):
        engine = LLM(tiny_model, kv_cache_size="1MiB", speculative="ngram")
    executor = engine._engine._executor
    submit = executor.submit
    steps = []

    def record_and_submit(chunks, matchers):
        steps.append((executor.num_steps_in_flight, chunks[0].num_draft_tokens))
        submit(chunks, matchers)

    monkeypatch.setattr(executor, "submit", record_and_submit)
    never_repeats = {"seed": 1, "max_tokens": 60, "presence_penalty": 2, "logprobs": 0, "ignore_eos": True}
    assert exact(generate(engine, [5], **never_repeats)) == exact(generate(llm, [5], **never_repeats))
    assert steps.count((1, 0)) > 40
    steps.clear()
    assert exact(generate(engine, [5], temperature=0, **NARROW)) == exact(generate(llm, [5], temperature=0, **NARROW))
    assert {num_in_flight for num_in_flight, num_drafts in steps if num_drafts} == {0}


class TestWithAPerfectDrafter:
    @pytest.fixture
    def engine(self, tiny_model):
        return LLM(tiny_model, kv_cache_size="1MiB", speculative="draft", speculative_model=str(tiny_model))

    def test_the_same_noise_makes_every_draft_agree_at_any_temperature(self, engine):
        together(engine)
        generate(engine, random_prompt(500), temperature=2, max_tokens=100, ignore_eos=True, presence_penalty=1)
        accepted, tried = counts(engine)
        assert accepted == tried > 200

    def test_a_sequence_stops_inside_an_accepted_run(self, engine, llm):
        free = generate(llm, [5], seed=1, max_tokens=30, ignore_eos=True).outputs[0]
        for index in range(3, 13):
            for stop in ({"stop_token_ids": [free.token_ids[index]]}, {"stop": free.text[2 * index : 2 * index + 2]}):
                params = {"seed": 1, "max_tokens": 30, "logprobs": 0, "ignore_eos": True, **stop}
                [wanted] = generate(llm, [5], **params).outputs
                assert (generate(engine, [5], **params).outputs, wanted.finish_reason) == ([wanted], "stop")
        assert counts(engine)[0] > 50

    def test_the_drafter_reuses_a_prefix_too(self, engine, monkeypatch):
        generate(engine, prompt := random_prompt(200), max_tokens=60, ignore_eos=True)
        executor = engine._engine._hooks[0]._proposer._executor
        computed = []
        submit = executor.submit
        monkeypatch.setattr(
            executor,
            "submit",
            lambda chunks, matchers: computed.extend(chunks[0].token_ids) or submit(chunks, matchers),
        )
        generate(engine, prompt, max_tokens=10, ignore_eos=True)
        accepted, tried = counts(engine)
        assert (0 < len(computed) < 30, accepted) == (True, tried)


def test_rejected_drafts_never_enter_the_prefix_cache(tiny_model, llm, monkeypatch):
    monkeypatch.setattr(NgramProposer, "estimate", lambda self, decode, most: DraftEstimate([0] * most))
    monkeypatch.setattr(
        NgramProposer, "propose", lambda self, requests, matchers: [[515] * count for _, count in requests]
    )
    engine = LLM(tiny_model, kv_cache_size="1MiB", speculative="ngram", num_speculative_tokens=31)
    output = generate(engine, prompt := random_prompt(14), seed=1, max_tokens=40, ignore_eos=True).outputs[0].token_ids
    assert counts(engine)[0] == 0 < counts(engine)[1]
    for tokens, cached in ((prompt + output[:1] + [515] * 20, 0), (prompt + output, 48)):
        got, wanted = (generate(each, tokens, temperature=0, logprobs=1) for each in (engine, llm))
        assert (got.num_cached_tokens, exact(got)) == (cached, exact(wanted))


@pytest.mark.parametrize(
    ("grammar", "least"),
    [
        ({"regex": "The quick brown fox jumps over the lazy dog in the (world|way), hello again world!"}, 8),
        # llguidance cannot roll this kind back.
        ({"grammar": 'start: word "the quick brown fox jumps"\nword[max_tokens=3]: /[a-z]+/'}, 0),
    ],
    ids=["regex", "no rollback"],
)
def test_what_a_grammar_forces_is_drafted(tiny_model, llm, grammar, least):
    engine = LLM(tiny_model, kv_cache_size="1MiB", speculative="ngram")
    got, wanted = (
        generate(each, [5], seed=1, logprobs=1, max_tokens=99, structured_outputs=grammar) for each in (engine, llm)
    )
    assert (got.outputs, counts(engine)[0] >= least) == (wanted.outputs, True)


def test_a_drafter_that_fails_costs_no_request(tiny_model, llm, monkeypatch, caplog):
    monkeypatch.setattr(NgramProposer, "propose", lambda self, requests, matchers: 1 / 0)
    assert crowd(LLM(tiny_model, kv_cache_size="1MiB", speculative="ngram")) == crowd(llm)
    assert "ZeroDivisionError" in caplog.text


def test_a_draft_that_overflows_costs_no_request(tiny_model, tmp_path, llm, monkeypatch):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    weights = safetensors.torch.load_file(tiny_model / "model.safetensors")
    weights["model.embed_tokens.weight"][515] = torch.nan
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    monkeypatch.setattr(NgramProposer, "estimate", lambda self, decode, most: DraftEstimate([0] * most))
    monkeypatch.setattr(
        NgramProposer, "propose", lambda self, requests, matchers: [[515] * count for _, count in requests]
    )
    engine = LLM(tmp_path, kv_cache_size="1MiB", speculative="ngram")
    assert exact(generate(engine, [5], seed=1, **NARROW)) == exact(generate(llm, [5], seed=1, **NARROW))


def test_a_drafters_steps_keep_to_the_budget(tiny_model, monkeypatch):
    settings = {"speculative": "draft", "speculative_model": str(tiny_model), "max_num_batched_tokens": 12}
    engine = LLM(tiny_model, kv_cache_size="1MiB", **settings)
    sizes = []
    forward = ModelRunner.forward
    monkeypatch.setattr(
        ModelRunner, "forward", lambda runner, inputs: sizes.append(len(inputs.input_ids)) or forward(runner, inputs)
    )
    engine.generate(
        [random_prompt(length) for length in (4, 4, 4, 40)], SamplingParams(seed=1, max_tokens=30), use_tqdm=False
    )
    assert (max(sizes), counts(engine)[0] > 20) == (12, True)
