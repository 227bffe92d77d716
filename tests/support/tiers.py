"""Decides which tests `make test` leaves to `make test-exhaustive`.

A test is exhaustive if it starts processes of its own, runs Triton or loads a real model. That is worked out from its
folder, fixtures and source, so a new test lands in the right tier with no marker. The markers override it.
"""

import functools
import inspect
import re
from pathlib import Path

MARKERS = [
    "exhaustive: left to `make test-exhaustive`",
    "quick: run by `make test`, whatever it starts",
    "sampled: every case but the first is exhaustive",
]
_TESTS = Path(__file__).parents[1]
_SLOW_PATHS = [_TESTS / name for name in ("chaos", "cluster", "gpu", "test_benchmarks.py")]
_SLOW_FIXTURES = {"real_model", "quick_interpreter", "drafters", "in_references"}
_SLOW_NAMES = re.compile(
    r"\b(Cluster|baton_up|run_baton|subprocess|tensor_parallel_size|pipeline_parallel_size|GPT2|LARGER_MODEL"
    r"|VISION_MODEL|EMBEDDING_MODEL|RERANKER|FLAN_T5|WHISPER)\b"
)
# The API tests share these clusters, so each starts only once.
_SHARED_FIXTURES = _TESTS / "api" / "conftest.py"


def mark_exhaustive_tests(items):
    sampled_functions = set()
    for item in items:
        if item.get_closest_marker("quick"):
            continue
        if _is_slow(item) or item.function in sampled_functions:
            item.add_marker("exhaustive")
        if item.get_closest_marker("sampled"):
            sampled_functions.add(item.function)


def _is_slow(item):
    if any(item.path.is_relative_to(path) for path in _SLOW_PATHS):
        return True
    parameters = list(item.callspec.params.values()) if hasattr(item, "callspec") else []
    # A parameter may name a fixture, or hold the settings of an engine.
    names = {*item.fixturenames, *(value for value in parameters if isinstance(value, str))}
    settings = {str(key) for value in parameters if isinstance(value, dict) for key in value}
    if names & _SLOW_FIXTURES or any(_SLOW_NAMES.fullmatch(name) for name in settings):
        return True
    fixtures = [definitions[-1].func for definitions in item._fixtureinfo.name2fixturedefs.values()]
    return any(_mentions_slow_name(inspect.unwrap(function)) for function in [item.function, *fixtures])


@functools.cache
def _mentions_slow_name(function):
    """Looks in a function's body, and in the helpers of the same file that it calls."""
    path = Path(inspect.getfile(function))
    if not path.is_relative_to(_TESTS) or path == _SHARED_FIXTURES:
        return False
    called = [function.__globals__.get(name) for name in function.__code__.co_names]
    helpers = [each for each in called if inspect.isfunction(each) and each.__module__ == function.__module__]
    for each in [function, *helpers]:
        body = inspect.getsource(each).partition("def ")[2]
        if _SLOW_NAMES.search(body):
            return True
    return False
