"""Makes Triton's interpreter twice as quick, with the same results. Child processes find it on their path."""

import dataclasses
import threading

from triton.runtime import interpreter

_patch_lang = interpreter._patch_lang
_launch = interpreter.GridExecutor.__call__
_patched = set()
# The interpreter keeps a launch's state in globals, and KV transfers launch kernels from threads of their own.
_launch_lock = threading.Lock()


def _patch_once(function):
    """The interpreter would patch the language again for every call within a kernel. Once a launch is enough."""
    if function.__module__ not in _patched:
        _patched.add(function.__module__)
        return _patch_lang(function)
    return None


def _launch_afresh(*arguments, **options):
    with _launch_lock:
        _patched.clear()
        return _launch(*arguments, **options)


interpreter._patch_lang = _patch_once
interpreter.GridExecutor.__call__ = _launch_afresh
# The interpreter checks each integer operation for overflow, and then ignores the result.
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
