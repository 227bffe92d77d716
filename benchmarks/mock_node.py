"""A mock decode node with no model, for benchmarking the router. Each stream gets one random token per step."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator
from typing import Any

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import NodeSettings
from common_engine.frontend.model_identity import tokenizer_digest
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.fingerprint import random_weights_digest
from common_engine.protocol.membership import HEARTBEAT_SECONDS, Member
from common_engine.protocol.rpc import new_server
from kv_store.directory.factory import open_directory

_VOCAB_SIZE = 49_152
_CONTEXT = 8192
_NUM_BLOCKS = 1 << 20


class MockDecodeNode(pb_grpc.NodeServicer):
    def __init__(self, settings: NodeSettings, name: str, step_seconds: float) -> None:
        self._settings = settings
        self._name = name
        self._step_seconds = step_seconds
        self._status = pb.NodeStatus(
            start_id=name,
            state="ready",
            fingerprint={"weights": random_weights_digest("cpu")},
            tokenizer_digest=tokenizer_digest(Checkpoint.open(settings)),
            limits=pb.Limits(vocab_size=_VOCAB_SIZE, max_model_len=_CONTEXT, kv_cache_tokens=16 * _NUM_BLOCKS),
            block_size=16,
            step_time=pb.StepTime(base=step_seconds),
            capacity=pb.Capacity(block_size=16, blocks=_NUM_BLOCKS, max_num_seqs=4096, max_num_batched_tokens=4096),
            backlog=pb.Backlog(),
        )

    async def run(self) -> None:
        directory, token = open_directory(self._settings)
        server = new_server(token, self._name)
        pb_grpc.add_NodeServicer_to_server(self, server)
        pb_grpc.add_DecodeServicer_to_server(self, server)
        port = server.add_insecure_port("127.0.0.1:0")
        member = Member(self._name, "decode", f"127.0.0.1:{port}", self._name)
        await server.start()
        try:
            while True:
                directory.announce(member)
                await asyncio.sleep(HEARTBEAT_SECONDS)
        finally:
            await server.stop(None)

    async def Status(self, request: pb.StatusRequest, context: Any) -> pb.NodeStatus:
        return self._status

    async def Generate(self, commands: AsyncIterator[pb.Command], context: Any) -> None:
        await context.send_initial_metadata([("x-baton-accepted", "1")])
        tokens_left: dict[int, int] = {}
        stepping = asyncio.create_task(self._step(tokens_left, context))
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(stepping.cancel)
            async for command in commands:
                if command.HasField("submit"):
                    tokens_left[command.id] = command.submit.request.params.max_tokens
                else:
                    tokens_left.pop(command.id, None)

    async def _step(self, tokens_left: dict[int, int], context: Any) -> None:
        now = asyncio.get_running_loop().time
        due = 0.0
        while True:
            # If the router reads too slowly, the node does not catch up afterwards.
            due = max(due + self._step_seconds, now())
            await asyncio.sleep(due - now())
            outputs = pb.Outputs()
            tokens = random.choices(range(100, _VOCAB_SIZE), k=len(tokens_left))
            for (request_id, num_left), token in zip(list(tokens_left.items()), tokens, strict=True):
                outputs.tokens.add(id=request_id, token=token, finish_reason="" if num_left > 1 else "length")
                tokens_left[request_id] -= 1
                if num_left == 1:
                    del tokens_left[request_id]
            await context.write(outputs)
