import functools
import importlib
import os
import signal
import tempfile
from pathlib import Path

import hypothesis
import pytest

# Child processes inherit these variables. The Makefile has already downloaded the real models.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "huggingface"))
_cache = tempfile.TemporaryDirectory(prefix="baton-tests-")
os.environ["XDG_CACHE_HOME"] = _cache.name
if os.environ.get("TEST_DEVICE") != "cuda":
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
# Otherwise torch's idle threads spin, and take CPU time from the tests that run beside them.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["NO_PROXY"] = "127.0.0.1,localhost"
for name in [name for name in os.environ if name.startswith(("BATON_", "VLLM_API_KEY"))]:
    del os.environ[name]
# A script's background jobs ignore Ctrl-C, and so would every process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")

from tests.support import fork_server, tiers  # noqa: E402 (pytest rewrites only modules that are imported later)

fork_server.enable()


def pytest_configure(config):
    for marker in tiers.MARKERS:
        config.addinivalue_line("markers", marker)


# It runs first so that `-m` sees the markers that it adds.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    tiers.mark_exhaustive_tests(items)


@pytest.fixture(autouse=True)
def _own_prompts(request):
    """A test's random prompts do not depend on the tests that ran before it."""
    from tests.support.models import fresh_prompts

    fresh_prompts.seed(request.node.nodeid)


@pytest.fixture
def quick_interpreter(monkeypatch):
    """Speeds up Triton's interpreter, in this process and in those that the test starts."""
    if os.environ.get("TRITON_INTERPRET"):
        module = importlib.import_module("tests.support.quick_interpreter.sitecustomize")
        folder = Path(module.__file__).parent
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep if "PYTHONPATH" in os.environ else None)


@pytest.fixture
def forked_workers(monkeypatch):
    """Makes the workers of an engine in this process start quickly."""
    if fork_server.is_enabled():
        from tests.support.forked_workers import ForkedChild

        monkeypatch.setattr("common_engine.executor.multiproc.local_workers.ChildProcess", ForkedChild)


@pytest.fixture(scope="session")
def triton_cache(pytestconfig):
    """A folder for TRITON_CACHE_DIR that outlives the run. Triton keys its entries by source, version and target."""
    return pytestconfig.rootpath / "build" / "triton-cache"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random bfloat16 Llama with a byte-level tokeniser and a chat template."""
    from tests.support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_sentencepiece_model(tmp_path_factory):
    """A random bfloat16 Llama with a tokeniser that adds a start token and strips a leading space."""
    from tests.support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("pieces"), tokenizer="sentencepiece")


@pytest.fixture(scope="session")
def family_model(tmp_path_factory):
    """A function that returns a tiny float32 model of the named native family. Each is saved only once."""
    from tests.support.models import FAMILIES, save_tiny_model

    return functools.cache(
        lambda name: save_tiny_model(tmp_path_factory.mktemp(name), dtype="float32", **FAMILIES[name])
    )


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """A function that returns a tiny float32 vision model of the named family. Each is saved only once."""
    from tests.support.vision import save_vision_model

    return functools.cache(lambda name: save_vision_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def in_references():
    """A function that calls another in the process of tests/support/references.py."""
    from tests.support.references import reference_process

    with reference_process() as call:
        yield call


@pytest.fixture(scope="session")
def adapters(tiny_model, tmp_path_factory):
    """Three LoRA adapters of the tiny model, by name. They differ in rank, scaling and target layers."""
    from tests.support.models import save_adapter

    configs = {
        "red": {},
        "green": {"r": 3, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
        "blue": {"r": 20, "layers_to_transform": [1], "target_modules": ["k_proj", "up_proj", "down_proj"]}
        | {"rank_pattern": {"up_proj": 4}, "alpha_pattern": {"k_proj": 40}},
    }
    return {
        name: save_adapter(tiny_model, tmp_path_factory.mktemp(name), seed=len(name), **config)
        for name, config in configs.items()
    }


@pytest.fixture(scope="session")
def real_model():
    """The folder of the default model."""
    from tests.support.real_model import fetch

    return fetch()


@pytest.fixture(scope="session")
def llm(tiny_model):
    """The tiny model in this process. Its outputs are what a cluster's are compared with."""
    from baton import LLM

    return LLM(tiny_model, kv_cache_size="16MiB")


@pytest.fixture(scope="session")
def drafters(tiny_model, llm, tmp_path_factory):
    """The engine settings for each method of speculative decoding on the tiny model."""
    from tests.support.drafters import save_drafters

    return save_drafters(tiny_model, llm, tmp_path_factory.mktemp("drafters"))


@pytest.fixture
def redis():
    from tests.support.redis_server import RedisServer

    with RedisServer() as server:
        yield server


@pytest.fixture(params=["folder", "redis"])
def url(request, tmp_path):
    """An empty location of each kind, for a directory or a store."""
    if request.param == "folder":
        return tmp_path.as_uri()
    return request.getfixturevalue("redis").url
