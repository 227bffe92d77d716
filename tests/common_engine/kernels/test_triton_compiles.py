import json
import os
import subprocess
import sys

import pytest

KERNELS = {"rotate_and_store", "attend_whole", "attend_in_parts", "merge_parts"}
KERNELS |= {"_product", "_normalize", "_gate", "_log_softmax", "_sample"}


@pytest.mark.parametrize(("capability", "dtype"), [(80, "float16"), (90, "bfloat16")])
def test_every_kernel_compiles_with_tensor_cores_and_no_spills(capability, dtype, tmp_path, pytestconfig):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.triton_compile", str(capability), dtype]
    kernels = json.loads(subprocess.check_output(command, env=env, cwd=pytestconfig.rootpath, timeout=220))
    assert {kernel["name"] for kernel in kernels} == KERNELS
    for kernel in kernels:
        assert kernel["stack"] == kernel["local"] == 0, kernel
        assert kernel["shared"] <= 99 << 10, kernel
        assert kernel["tensor_cores"] == kernel["name"].startswith(("attend", "_product")), kernel
