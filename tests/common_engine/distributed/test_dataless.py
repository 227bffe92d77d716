"""What can be shown of a GPU's steps without a GPU, by running them on meta tensors and compiling their kernels."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.dataless_matmuls import matmul_kernel_names

pytestmark = pytest.mark.timeout(900)
KERNELS = {"_plan_attention", "rotate_and_store", "attend", "_convert_spans", "_gather_pages", "_scatter_pages"}
KERNELS |= {"_log_softmax", "_apply_penalties", "_sample"}
KERNELS |= {"_rotate", "_store_latent", "_select_positions", "attend_latent", "_conv", "_scan"}
KERNELS |= {"_selective_scan", "_compress", "_hyper_connection_weights", "_mix_streams"}


@pytest.fixture(scope="module", params=[(80, "float16"), (90, "bfloat16"), (100, "bfloat16")], ids=str)
def report(request, triton_cache, pytestconfig):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(triton_cache)}
    command = [sys.executable, "-m", "tests.support.dataless_gpu", *map(str, request.param)]
    return json.loads(subprocess.check_output(command, env=env, cwd=pytestconfig.rootpath, timeout=880))


def test_every_kernel_compiles_with_tensor_cores_and_no_spills(report):
    assert {kernel["name"] for kernel in report["kernels"]} == KERNELS | matmul_kernel_names(report["capability"])
    for kernel in report["kernels"]:
        assert kernel["stack"] == kernel["local"] == 0, kernel
        assert kernel["fits"], kernel
        multiplies = any(word in kernel["name"] for word in ("attend", "matmul", "select_"))
        assert kernel["tensor_cores"] == (multiplies and not kernel["is_float32"]), kernel


def test_attention_loads_its_next_keys_while_it_computes(report):
    attending = [kernel for kernel in report["kernels"][: report["num_model_kernels"]] if kernel["name"] == "attend"]
    assert [kernel["loads_ahead"] for kernel in attending] == [True] * 4


def test_attention_converts_an_fp8_cache_in_hardware_from_ada_on(report):
    converting = [kernel for kernel in report["kernels"] if kernel["converts_fp8_in_hardware"]]
    assert sum(kernel["name"] == "attend" for kernel in converting) == (0 if report["capability"] == "80" else 3)


def test_a_decode_layer_takes_eight_launches(report):
    expected = ["_normalize", "mm", "attend", "addmm", "_normalize", "mm", "_activate", "addmm"]
    assert report["runs"]["8B"]["decode_layer"] == expected


def test_every_step_is_one_replay(report):
    for name, run in report["runs"].items():
        assert run["num_mixed_steps"] > 0
        if name == "large steps":
            assert 0 < run["num_replays"] < run["num_steps"]
            continue
        assert run["num_replays"] == run["num_steps"]
        # These fill in the placeholders, and pick out the rows that sample.
        assert run["launches_beside_graphs"] == ["clamp_", "index_copy_", "index_select"]


def test_a_step_mixes_no_devices_reads_nothing_back_and_waits_once(report):
    for run in report["runs"].values():
        assert run["failures"] == []
        assert run["num_waits"] == run["num_steps"]
        assert run["num_async_steps"] > 3


def test_no_kernel_is_first_used_after_the_warm_up(report):
    assert not any(run["cold"] for run in report["runs"].values())


def test_models_with_an_encoder_mix_no_devices_and_read_nothing_back(report):
    if report["capability"] != "90":
        pytest.skip("they run on one GPU only, to save time")
    tokens = ["Token"] * 3
    assert list(report["encoder_events"].values()) == [["Pooled"], tokens, *[["EncodeMedia", *tokens]] * 2]
