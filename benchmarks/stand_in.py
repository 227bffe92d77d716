"""A decode node with no model. It gives each of its streams a token a step."""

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
_BLOCKS = 1 << 20


class StandIn:
    def __init__(self, settings: NodeSettings, name: str, step_seconds: float) -> None:
        self._settings = settings
        self._name = name
        self._step_seconds = step_seconds
        self._status = pb.NodeStatus(
            start_id=name,
            state="ready",
            fingerprint={"weights": random_weights_digest("cpu")},
            tokenizer_digest=tokenizer_digest(Checkpoint.open(settings)),
            limits=pb.Limits(vocab_size=_VOCAB_SIZE, max_model_len=_CONTEXT, kv_cache_tokens=16 * _BLOCKS),
            block_size=16,
            step_time=pb.StepTime(base=step_seconds),
            capacity=pb.Capacity(block_size=16, blocks=_BLOCKS, max_num_seqs=4096, max_num_batched_tokens=4096),
            backlog=pb.Backlog(),
        )

    async def run(self) -> None:
        directory, token = open_directory(self._settings)
        server = new_server(token, self._name)
        pb_grpc.add_NodeServicer_to_server(self, server)
        pb_grpc.add_DecodeServicer_to_server(self, server)
        member = Member(self._name, "decode", f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", self._name)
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
            # If the router holds it up, the lost time is not made good.
            due = max(due + self._step_seconds, now())
            await asyncio.sleep(due - now())
            outputs = pb.Outputs()
            drawn = random.choices(range(100, _VOCAB_SIZE), k=len(tokens_left))
            for (number, left), token in zip(list(tokens_left.items()), drawn, strict=True):
                outputs.tokens.add(id=number, token=token, finish_reason="" if left > 1 else "length")
                tokens_left[number] -= 1
                if left == 1:
                    del tokens_left[number]
            await context.write(outputs)
