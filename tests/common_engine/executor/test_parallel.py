"""Tensor and pipeline parallelism, over real worker processes."""

import gc
import os
import signal

import psutil
import pytest

from baton import LLM, SamplingParams
from common_engine.executor.multiproc import local_workers, worker_group
from common_engine.executor.multiproc.child_process import ChildProcess
from common_engine.support.errors import EngineLost, StartupError
from tests.support import faulty_workers
from tests.support.cluster import wait_until
from tests.support.models import FAMILIES, edit_json, random_prompt, save_tiny_model
from tests.support.results import errors_against, exact, generate, in_transformers, scored
from tests.support.same_tokens import PARAMS, PROMPTS, outcome, together

TEXT = (
    "In a relay race, four runners each cover one leg of the course, and pass a baton from hand to hand "
    "inside a marked zone. A team with slower runners often wins, because it loses less time at each exchange. "
) * 2


@pytest.mark.usefixtures("forked_workers")
@pytest.mark.parametrize("settings", [{"tensor_parallel_size": 3}, {"pipeline_parallel_size": 2}], ids=str)
def test_the_real_model_is_bit_identical_to_a_single_process(real_model, settings):
    single = LLM(real_model, kv_cache_size="16MiB", max_model_len=256)
    parallel = LLM(real_model, kv_cache_size="16MiB", max_model_len=256, **settings)
    assert outcome(generate(parallel, TEXT, **scored(16))) == outcome(generate(single, TEXT, **scored(16)))
    assert os.getpid() not in parallel._engine.workers.pids


@pytest.mark.usefixtures("forked_workers")
@pytest.mark.parametrize("settings", [{"pipeline_parallel_size": 2}, {"enable_expert_parallel": True}], ids=str)
def test_the_reference_kernels_match_transformers_in_shards(tmp_path, settings):
    save_tiny_model(tmp_path, dtype="float32", tie_word_embeddings=True, **FAMILIES["Mixtral"])
    parallel = LLM(tmp_path, kv_cache_size="1MiB", kernels="reference", tensor_parallel_size=2, **settings)
    assert errors_against(in_transformers(tmp_path), generate(parallel, random_prompt(70), **scored(5))).max() < 1e-4


@pytest.mark.usefixtures("forked_workers")
def test_every_kind_of_request_crosses_the_wire_unchanged(tiny_model, llm):
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    parallel = LLM(tiny_model, kv_cache_size="1MiB", max_num_batched_tokens=37, **sizes)
    assert list(map(outcome, together(parallel))) == list(map(outcome, together(llm)))


@pytest.mark.parametrize("faulty_rank", [1, 2], ids=["in the first stage", "in the last stage"])
def test_an_error_in_one_worker_fails_its_request_and_the_workers_go_on(tiny_model, llm, monkeypatch, faulty_rank):
    monkeypatch.setattr(local_workers, "_run_worker", faulty_workers.run_worker)
    monkeypatch.setenv("FAULTY_RANK", str(faulty_rank))
    parallel = LLM(tiny_model, kv_cache_size="1MiB", tensor_parallel_size=2, pipeline_parallel_size=2)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="The engine failed on this request: no room for the test's prompt"):
            generate(parallel, [faulty_workers.FAILS_IN_A_WORKER, 5])
        assert outcome(generate(parallel, [5, 6], **scored(4))) == outcome(generate(llm, [5, 6], **scored(4)))


@pytest.mark.usefixtures("forked_workers")
def test_tensor_parallelism_is_batch_invariant(tiny_model):
    llm = LLM(tiny_model, kv_cache_size="1MiB", tensor_parallel_size=4, enable_prefix_caching=False)
    all_params = [SamplingParams(**vars(params) | {"max_tokens": 4}) for params in PARAMS]
    alone = []
    for prompt, params in zip(PROMPTS, all_params, strict=True):
        alone += llm.generate([prompt], params, use_tqdm=False)
    batched = llm.generate(PROMPTS, all_params, use_tqdm=False)
    assert list(map(outcome, batched)) == list(map(outcome, alone))


def test_dummy_weights_need_no_files_and_do_not_depend_on_the_parallel_size(tmp_path):
    save_tiny_model(tmp_path).joinpath("model.safetensors").unlink()
    single = LLM(tmp_path, load_format="dummy", kv_cache_size="1MiB")
    parallel = LLM(tmp_path, load_format="dummy", kv_cache_size="1MiB", pipeline_parallel_size=2)
    assert exact(generate(parallel, [5], seed=1, logprobs=2)) == exact(generate(single, [5], seed=1, logprobs=2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel_size": 2}, "9 heads, 3 KV heads and MLP of 1536. Choose one of: 1, 3."),
        ({"pipeline_parallel_size": 31}, "30 layers. Choose one of: 1, 2, 3, 4, .* 30."),
    ],
)
def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do(real_model, settings, message):
    with pytest.raises(StartupError, match=message):
        LLM(real_model, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data_parallel_size": 2}, "and --enable-expert-parallel. For independent replicas"),
        ({"data_parallel_size": 2, "enable_expert_parallel": True}, "needs a router"),
        ({"enable_eplb": True}, "--enable-eplb needs --enable-expert-parallel"),
        ({"enable_eplb": True, "enable_expert_parallel": True}, "needs several workers"),
        ({"num_redundant_experts": 2}, "needs --enable-eplb"),
        (
            {
                "tensor_parallel_size": 4,
                "enable_expert_parallel": True,
                "enable_eplb": True,
                "num_redundant_experts": 4,
            },
            "Choose 2 plus a multiple of 4, up to 30.",
        ),
    ],
)
@pytest.mark.quick
def test_settings_of_the_experts_that_cannot_work_are_refused(family_model, settings, message):
    with pytest.raises(StartupError, match=message):
        LLM(family_model("Qwen3Moe"), **settings)


def test_an_error_in_loading_is_one_line_and_leaves_no_worker(tmp_path):
    edit_json(save_tiny_model(tmp_path) / "config.json", intermediate_size=128)
    children_before = set(psutil.Process().children())
    with pytest.raises(StartupError, match=r"^model.layers.\d.mlp.gate_proj.weight in .* belong together.$"):
        LLM(tmp_path, kv_cache_size="1MiB", pipeline_parallel_size=2)
    assert set(psutil.Process().children()) <= children_before


def test_workers_outlive_an_interrupt_and_end_with_their_llm(tiny_model, llm, monkeypatch):
    parallel = LLM(tiny_model, kv_cache_size="1MiB", pipeline_parallel_size=2, max_num_batched_tokens=8)
    with monkeypatch.context() as patch:
        # The interrupt comes after the workers have been sent a forward pass, and before they are asked to sample.
        patch.setattr(worker_group.WorkerClient, "notify", interrupting(worker_group.WorkerClient.notify))
        with pytest.raises(KeyboardInterrupt):
            generate(parallel, random_prompt(30))
    assert exact(generate(parallel, [5, 6], seed=1, logprobs=1)) == exact(generate(llm, [5, 6], seed=1, logprobs=1))
    pids = parallel._engine.workers.pids
    del parallel
    gc.collect()
    wait_until(lambda: not any(map(psutil.pid_exists, pids)))


def interrupting(function):
    def call_and_interrupt(*args):
        function(*args)
        signal.raise_signal(signal.SIGINT)

    return call_and_interrupt


def test_a_dead_worker_is_an_error_and_not_a_hang(tiny_model):
    llm = LLM(tiny_model, kv_cache_size="1MiB", tensor_parallel_size=2)
    os.kill(llm._engine.workers.pids[1], signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(EngineLost, match=r"Worker 1 .* was ended by SIGKILL"):
            generate(llm, [5, 6])


def test_a_worker_that_freezes_as_it_starts_is_given_up(tiny_model, monkeypatch):
    start = ChildProcess.__init__

    def start_frozen(process, *args):
        start(process, *args)
        process.signal(signal.SIGSTOP)

    monkeypatch.setattr(ChildProcess, "__init__", start_frozen)
    monkeypatch.setattr(worker_group, "STARTUP_HANG_SECONDS", 1)
    with pytest.raises(EngineLost, match="has not answered for 1 s"):
        LLM(tiny_model, kv_cache_size="1MiB", pipeline_parallel_size=2)
