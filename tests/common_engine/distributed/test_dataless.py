"""What can be shown of a GPU's steps without a GPU, by running them on meta tensors and compiling their kernels."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.dataless_matmuls import matmul_kernel_names

pytestmark = pytest.mark.timeout(600)
KERNELS = {
    "rotate_and_store",
    "attend_prefill",
    "attend_split_kv",
    "merge_kv_splits",
    "_gather_pages",
    "_scatter_pages",
}
KERNELS |= {"_log_softmax", "_sample"}
# These are compiled only for sm_90, at the shapes of the published models that use them.
SM90_KERNELS = {"_rotate", "_store_latent", "_select_positions", "attend_latent", "_conv", "_scan"}
SM90_KERNELS |= {"_selective_scan", "_compress", "_hyper_connection_weights", "_mix_streams"}


@pytest.fixture(
    scope="module", params=[(80, "float16"), pytest.param((90, "bfloat16"), marks=pytest.mark.exhaustive)], ids=str
)
def report(request, triton_cache, pytestconfig):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(triton_cache)}
    command = [sys.executable, "-m", "tests.support.dataless_gpu", *map(str, request.param)]
    return json.loads(subprocess.check_output(command, env=env, cwd=pytestconfig.rootpath, timeout=580))


def test_every_kernel_compiles_with_tensor_cores_and_no_spills(report):
    assert {kernel["name"] for kernel in report["kernels"]} == KERNELS | matmul_kernel_names(report["capability"]) | (
        SM90_KERNELS if report["capability"] == "90" else set()
    )
    for kernel in report["kernels"]:
        assert kernel["stack"] == kernel["local"] == 0, kernel
        assert kernel["fits"], kernel
        assert kernel["tensor_cores"] == any(word in kernel["name"] for word in ("attend", "matmul", "select_")), kernel


def test_attention_loads_its_next_keys_while_it_computes(report):
    attending = [
        kernel for kernel in report["kernels"][: report["num_model_kernels"]] if kernel["name"].startswith("attend")
    ]
    assert [kernel["loads_ahead"] for kernel in attending] == [True] * 3


def test_a_step_mixes_no_devices_reads_nothing_back_and_waits_once(report):
    for run in report["runs"]:
        assert run["failures"] == []
        assert run["num_waits"] == run["num_steps"]
        assert run["num_async_steps"] > 3


def test_no_kernel_is_first_used_after_the_warm_up(report):
    assert [run["cold"] for run in report["runs"]] == [[], []]
