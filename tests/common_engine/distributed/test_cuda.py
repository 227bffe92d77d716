"""`--device cuda` from start to answer, with a stand-in for CUDA. tests/gpu has the real thing."""

import pytest
import torch

from baton import LLM, SamplingParams
from common_engine.distributed import cuda
from common_engine.support.errors import EngineLost, StartupError
from tests.support import stand_in_cuda
from tests.support.models import BLOCK_BYTES, random_prompt
from tests.support.results import exact

pytestmark = pytest.mark.usefixtures("quick_interpreter")
GIB = 1 << 30
SMALL = {"kernels": "triton", "dtype": "float16", "deterministic": True}
SMALL |= {"max_num_seqs": 4, "max_num_batched_tokens": 6, "max_model_len": 24}


def test_padded_graphs_give_the_eager_tokens_in_a_pool_that_profiling_has_sized(tiny_model, monkeypatch):
    prompts = [random_prompt(length) for length in (1, 2, 3)]
    params = [SamplingParams(seed=1, max_tokens=count, logprobs=1, ignore_eos=True) for count in (3, 4, 5)]
    wanted = LLM(tiny_model, enforce_eager=True, **SMALL).generate(prompts, params, use_tqdm=False)
    peak = 4 * GIB - cuda._UNCOUNTED_BYTES - cuda._SLACK_BYTES - 50 * BLOCK_BYTES
    stand_in_cuda.install(monkeypatch, total=8 * GIB, free=7 * GIB, peak=peak)
    llm = LLM(tiny_model, gpu_memory_utilization=0.5, **SMALL)
    graphs, stand_in_cuda.Graph.replays = torch.cuda.graph.call_count, 0
    assert list(map(exact, llm.generate(prompts, params, use_tqdm=False))) == list(map(exact, wanted))
    assert (llm._engine.stats().num_blocks, stand_in_cuda.Graph.replays, torch.cuda.graph.call_count) == (
        50,
        4,
        graphs,
    )


def test_the_room_is_what_others_leave_and_none_is_an_error(tiny_model, monkeypatch, caplog):
    stand_in_cuda.install(
        monkeypatch, total=80 * GIB, free=3 * GIB + cuda._UNCOUNTED_BYTES // 2, peak=GIB - cuda._SLACK_BYTES
    )
    assert cuda.CudaDevice().available_kv_cache_bytes(0.9) == 2 * GIB
    assert "leave only 2 GiB" in caplog.text
    with pytest.raises(StartupError, match=r"Raise --gpu-memory-utilization \(this node has 0.01\)"):
        LLM(tiny_model, gpu_memory_utilization=0.01, **SMALL | {"max_num_seqs": 1, "max_num_batched_tokens": 1})


def test_a_gpu_that_fails_or_hangs_is_lost(monkeypatch):
    stand_in_cuda.install(monkeypatch, total=0, free=0, peak=0)
    monkeypatch.setattr(cuda, "_MAX_WAIT_SECONDS", 0.01)
    device, event = cuda.CudaDevice(), torch.cuda.current_stream().record_event()
    event.query.return_value = False
    with pytest.raises(EngineLost, match="has not responded"):
        device.download([torch.ones(1)])()
    event.query.side_effect = RuntimeError("CUDA error: an illegal memory access was encountered")
    with pytest.raises(EngineLost, match="illegal memory access"):
        device.synchronize()


def test_an_old_gpu_is_refused(monkeypatch):
    stand_in_cuda.install(monkeypatch, total=0, free=0, peak=0)
    torch.cuda.get_device_properties(0).major = 7
    with pytest.raises(StartupError, match=r"capability 7\.0"):
        cuda.CudaDevice()
