"""The fork server imports this, so that the nodes which are forked from it have little left to import."""

import gc
import importlib

from common_engine.support.garbage_collection import garbage_collection_paused

_MODULES = (
    "baton.launcher.engine_node",
    "prefill_node.encode_node",
    "common_engine.engine_builder",
    "common_engine.worker.worker",
    "common_engine.kernels.cpu.backend",
)

with garbage_collection_paused():
    for name in _MODULES:
        importlib.import_module(name)
    # A collection would write to these objects, and so give each node a copy of their memory.
    gc.freeze()
