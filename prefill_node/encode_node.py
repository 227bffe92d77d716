"""A node of the encode pool. It has a model's vision tower, and neither its language model nor a KV cache."""

import contextlib
import dataclasses
from collections.abc import Awaitable

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import NodeSettings
from common_engine.distributed.device_selection import with_device
from common_engine.loading.model_config import read_config
from common_engine.loading.parsed_checkpoint import ParsedCheckpoint
from common_engine.loading.stored_weights import match_stored_weights
from common_engine.media_encoder.interface import MediaEncoder
from common_engine.media_encoder.loader import check_takes_images, open_media_encoder
from common_engine.node.server import Node
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.fingerprint import random_weights_digest, weights_digest
from common_engine.protocol.request import Limits
from common_engine.protocol.wire import TASKS_BY_ROLE, encode_limits
from common_engine.support.daemon_thread import in_daemon_thread
from common_engine.support.digests import file_digests
from common_engine.support.resources import usable_cores
from kv_store.directory.factory import open_directory
from kv_store.services import make_encoder_cache_service, open_store_client


class EncodeNode(Node):
    def __init__(self, settings: NodeSettings, parsed: ParsedCheckpoint | None = None) -> None:
        self._parsed = parsed
        # It may be given the flags of the whole cluster, but a tower runs in one process.
        settings = dataclasses.replace(settings.unsharded(), lora_modules=None, max_loras=None)
        directory, token = open_directory(settings)
        self._encoder_cache = make_encoder_cache_service(
            settings, open_store_client(settings), token, encodes_for_others=True
        )
        super().__init__(settings, "encode", [self._encoder_cache], directory, token)

    async def _start(
        self, checkpoint: Checkpoint, address: str, cleanup: contextlib.AsyncExitStack
    ) -> tuple[pb.NodeStatus, list[Awaitable[None]]]:
        encoder, weights = await in_daemon_thread(lambda: self._open_encoder(checkpoint))
        await self._encoder_cache.open(encoder, address)
        limits = Limits(0, 0, 0, takes_priorities=False, tasks=TASKS_BY_ROLE["encode"])
        description = pb.NodeStatus(
            fingerprint={"weights": weights}, limits=encode_limits(limits), connector=self._settings.connector
        )
        return description, []

    def _add_load(self, status: pb.NodeStatus) -> None:
        status.load.running = min(self._encoder_cache.num_queued_items, 1)
        status.load.waiting = self._encoder_cache.num_queued_items - status.load.running

    def _open_encoder(self, checkpoint: Checkpoint) -> tuple[MediaEncoder, str]:
        """Also returns the digest of the model's weights."""
        settings = with_device(dataclasses.replace(self._settings, threads=self._settings.threads or usable_cores()))
        parsed = self._parsed
        config = parsed.config if parsed and parsed.is_current(checkpoint) else read_config(checkpoint, settings)
        check_takes_images(settings.model, config)
        if settings.load_format == "dummy":
            weights = random_weights_digest(settings.device)
        else:
            weights = weights_digest(file_digests(checkpoint.with_weights().weight_files()))
            config = match_stored_weights(config, checkpoint, settings)
        encoder = open_media_encoder(settings, checkpoint, config, weights)
        assert encoder
        return encoder, weights
