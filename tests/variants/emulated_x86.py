"""A pytest plugin that puts the emulated build of the C++ kernels in place of the real one."""

import importlib.util
import re
import sys
from pathlib import Path

_NAME = "common_engine.kernels.cpu._native"
[_PATH] = (Path(__file__).parents[2] / "build" / "emulated-x86").rglob("_native.*.so")

_module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(_NAME, _PATH))
_module.__spec__.loader.exec_module(_module)
sys.modules[_NAME] = _module

# Emulation is slow. So `avx512` runs every case, and each of the others only those in which its code differs.
_INTEGER_CASES = r"test_linear.*(quantised|int8|int4)"
_CASES = {
    "avx512": "",
    "avx512_bf16": "bfloat16",
    "avx512_vnni": _INTEGER_CASES,
    "avx2_vnni": _INTEGER_CASES,
    "amx": f"{_INTEGER_CASES}|test_linear.*bfloat16",
}
assert set(_module.variants()) == {*_CASES, "portable"}


def pytest_collection_modifyitems(items):
    items[:] = filter(_is_wanted, items)


def _is_wanted(item):
    parameters = map(str, item.callspec.params.values()) if hasattr(item, "callspec") else ()
    return any(re.search(_CASES[each], item.nodeid) for each in parameters if each in _CASES)
