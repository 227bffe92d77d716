"""What Baton's own code does around CUDA: padding inputs for graphs, sizing the KV cache, and reporting failures.

torch.cuda is mocked, so these tests show nothing about CUDA, streams or the GPU kernels. tests/gpu covers those.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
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
SMALLEST = SMALL | {"max_num_seqs": 1, "max_num_batched_tokens": 1}


def test_padded_inputs_give_the_eager_tokens_and_the_reported_peak_sizes_the_kv_cache(tiny_model, monkeypatch):
    prompts = [random_prompt(length) for length in (1, 2, 3)]
    params = [SamplingParams(seed=1, max_tokens=count, logprobs=1, ignore_eos=True) for count in (3, 4, 5)]
    expected = LLM(tiny_model, enforce_eager=True, **SMALL).generate(prompts, params, use_tqdm=False)
    peak_bytes = 4 * GIB - cuda._UNCOUNTED_BYTES - cuda._SLACK_BYTES - 50 * BLOCK_BYTES
    stand_in_cuda.install(monkeypatch, total_bytes=8 * GIB, free_bytes=7 * GIB, peak_bytes=peak_bytes)
    llm = LLM(tiny_model, gpu_memory_utilization=0.5, **SMALL)
    assert llm._engine.stats().num_blocks == 50

    num_captures_at_start = torch.cuda.graph.call_count
    stand_in_cuda.FakeGraph.num_replays = 0
    assert list(map(exact, llm.generate(prompts, params, use_tqdm=False))) == list(map(exact, expected))
    assert stand_in_cuda.FakeGraph.num_replays == 5
    assert torch.cuda.graph.call_count == num_captures_at_start


def test_the_kv_cache_gets_only_what_other_processes_leave_and_too_little_is_an_error(tiny_model, monkeypatch, caplog):
    free_bytes = 3 * GIB + cuda._UNCOUNTED_BYTES // 2
    stand_in_cuda.install(monkeypatch, total_bytes=80 * GIB, free_bytes=free_bytes, peak_bytes=GIB - cuda._SLACK_BYTES)
    assert cuda.CudaDevice().available_kv_cache_bytes(0.9) == 2 * GIB
    assert "leave only 2 GiB" in caplog.text
    with pytest.raises(StartupError, match=r"Raise --gpu-memory-utilization \(this node has 0.01\)"):
        LLM(tiny_model, gpu_memory_utilization=0.01, **SMALLEST)


def test_an_event_that_never_completes_or_that_raises_becomes_engine_lost(monkeypatch):
    stand_in_cuda.install(monkeypatch)
    monkeypatch.setattr(cuda, "_MAX_WAIT_SECONDS", 0.01)
    device = cuda.CudaDevice()
    event = torch.cuda.current_stream().record_event()
    event.query.return_value = False
    with pytest.raises(EngineLost, match="has not responded"):
        device.download([torch.ones(1)])()
    event.query.side_effect = RuntimeError("CUDA error: an illegal memory access was encountered")
    with pytest.raises(EngineLost, match="illegal memory access"):
        device.synchronize()


def _transfer(device):
    with device.transfer_stream():
        pass


@pytest.mark.parametrize(
    "prepare",
    [
        lambda device: lambda: device.upload(np.ones(1)),
        lambda device: lambda: device.upload_into(torch.ones(1), np.ones(1)),
        lambda device: lambda: device.allocate_pinned(1),
        lambda device: lambda: _transfer(device),
        lambda device: device.download([torch.ones(1)]),
        lambda device: lambda: device.start_transfer(lambda: None),
        lambda device: device.start_transfer(lambda: None),
        lambda device: device.synchronize,
    ],
)
def test_any_thread_that_uses_a_worker_gpu_selects_it(monkeypatch, prepare):
    stand_in_cuda.install(monkeypatch)
    torch.cuda.current_device.return_value = 3
    current = threading.local()
    torch.cuda.set_device.side_effect = lambda index: setattr(current, "gpu", index)
    work = prepare(cuda.CudaDevice())
    with ThreadPoolExecutor(1) as thread:
        thread.submit(work).result()
        assert thread.submit(lambda: current.gpu).result() == 3
