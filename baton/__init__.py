"""Baton serves large language models from separate prefill and decode pools."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from baton.engine_args import EngineArgs
    from baton.llm import LLM
    from baton.outputs import RequestOutput
    from common_engine.frontend.beam_search import BeamSearchParams
    from common_engine.frontend.pooling import PoolingParams
    from common_engine.protocol.params import SamplingParams

__all__ = ["LLM", "BeamSearchParams", "EngineArgs", "PoolingParams", "RequestOutput", "SamplingParams"]

# These are imported on first use, since `LLM` imports torch and a router must not.
_MODULES = {
    "LLM": "baton.llm",
    "EngineArgs": "baton.engine_args",
    "RequestOutput": "baton.outputs",
    "SamplingParams": "common_engine.protocol.params",
    "BeamSearchParams": "common_engine.frontend.beam_search",
    "PoolingParams": "common_engine.frontend.pooling",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'baton' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
