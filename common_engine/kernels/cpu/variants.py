"""Says which of the C++ kernels' instruction sets this CPU can run. It needs no torch."""

from common_engine.config import EngineSettings


def native_variants() -> list[str]:
    """Returns the instruction sets of the C++ kernels that this CPU can run, fastest first, or [] if none is built."""
    try:
        from common_engine.kernels.cpu import _native
    except ImportError:
        return []
    return _native.variants()


def native_variant_for(settings: EngineSettings) -> str | None:
    """Returns the variant that an engine will run, or None if it has another backend. Its device must be settled."""
    runnable = native_variants() if settings.device == "cpu" else []
    return next((name for name in runnable if settings.kernels in ("auto", name)), None)
