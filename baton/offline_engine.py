"""Drives an engine in the caller's thread, and does the work that a node's services would do for it."""

import contextlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from common_engine.config import EngineSettings
from common_engine.engine import Engine
from common_engine.kv_cache.encoder_cache import EncoderCache
from common_engine.protocol.events import EncodeMedia, Event, Failure, LoadAdapter, Pooled, Token
from common_engine.protocol.media import Embeddings, MediaItem, embeddings_key
from common_engine.protocol.request import Request
from common_engine.support.errors import RequestError


class OfflineEngine:
    def __init__(self, engine: Engine, settings: EngineSettings) -> None:
        self._engine = engine
        self._has_worker_processes = settings.world_size > 1
        self._encoder = engine.media_encoder
        # Sequences share one copy of an item, for as long as any of them holds it.
        self._copies = weakref.WeakValueDictionary[bytes, Embeddings]()
        if self._encoder:
            bytes_per_token = self._encoder.bytes_per_token
            self._encoder_cache = EncoderCache(settings.encoder_cache_bytes(bytes_per_token), bytes_per_token)

    def run(self, requests: Mapping[int, Request], on_output: Callable[[Any], None]) -> None:
        """Steps the engine until these requests, whose ids are the keys, have finished.

        `on_output` gets each `Token`, or each `Pooled` if the model is a pooling model.
        """
        engine = self._engine

        def on_events(events: list[Event]) -> None:
            for event in events:
                if isinstance(event, Failure):
                    error_type = RuntimeError if event.status >= 500 else RequestError
                    raise error_type(event.message)
                if isinstance(event, LoadAdapter):
                    engine.finish_lora_load(event, engine.load_lora(event))
                elif isinstance(event, EncodeMedia):
                    salt = requests[event.request_id].cache_salt
                    engine.finish_encoding(event, {item.digest: self._embeddings(item, salt) for item in event.items})
                else:
                    assert isinstance(event, Token | Pooled)
                    on_output(event)

        try:
            for request_id, request in requests.items():
                matchers = engine.grammar_compiler.matchers(request.grammar, len(request.choices))
                engine.add_request(request_id, request, matchers=matchers)
            with self._torch_threads():
                while engine.step(on_events):
                    pass
        except BaseException:
            # Ctrl-C can strike in the middle of the scheduler's bookkeeping, so the engine starts afresh.
            engine.reset()
            raise

    def _torch_threads(self) -> contextlib.AbstractContextManager[None]:
        """Keeps torch to one thread beside the C++ kernels, as a node does, and then restores the caller's setting."""
        # The other kernels have no threads to compete with, and a change would make torch.compile discard its code.
        if self._has_worker_processes or self._engine.kernels in ("reference", "triton"):
            return contextlib.nullcontext()
        from common_engine.kernels.torch_threads import one_torch_thread

        return one_torch_thread()

    def _embeddings(self, item: MediaItem, cache_salt: str) -> Embeddings:
        assert self._encoder
        key = embeddings_key(self._encoder.identity, cache_salt, item)
        embeddings = self._copies.get(key)
        if embeddings is None:
            embeddings = self._read_or_encode(key, item)
            self._copies[key] = embeddings
        return embeddings

    def _read_or_encode(self, key: bytes, item: MediaItem) -> Embeddings:
        assert self._encoder
        cache = self._encoder_cache
        if block_ids := cache.retain(key, item.num_embeddings):
            embeddings = cache.read(block_ids, item.num_embeddings)
        else:
            embeddings = self._encoder.encode(item)
            if block_ids := cache.allocate(item.num_embeddings):
                cache.write(block_ids, embeddings)
                cache.commit(key, block_ids)
        cache.block_pool.release(block_ids or [])
        cache.block_pool.take_events()  # No router follows this cache.
        return embeddings
