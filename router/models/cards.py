"""Asks nodes for their model cards, and makes a model's frontend from one."""

import dataclasses
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from common_engine.checkpoint.files import Checkpoint
from common_engine.config.model import CARD_SETTINGS
from common_engine.frontend.model_card import unpack_files
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.membership import ClusterToken, Member
from common_engine.protocol.rpc import credentials, open_channel
from router.cluster.model_binding import Exclusion
from router.config import RouterSettings
from router.models.factory import Frontend

_CARD_TIMEOUT_SECONDS = 10.0
_FILES_TIMEOUT_SECONDS = 60.0


async def fetch_card(member: Member, token: ClusterToken, *, with_files: bool = False) -> pb.ModelCard:
    async with open_channel(member.address) as channel:
        card: pb.ModelCard = await pb_grpc.NodeStub(channel).DescribeModel(
            pb.ModelCardRequest(with_files=with_files),
            metadata=credentials(token(), member.start_id),
            timeout=_FILES_TIMEOUT_SECONDS if with_files else _CARD_TIMEOUT_SECONDS,
        )
    return card


def name_and_version(card: pb.ModelCard) -> tuple[str, str]:
    values = json.loads(card.settings)
    return values["served_model_name"][0], values["model_version"] or ""


def load_frontend(
    card: pb.ModelCard, router_settings: RouterSettings, folder: tempfile.TemporaryDirectory[str]
) -> Frontend:
    """The folder must last as long as the frontend, since a model's own code is read from there again."""
    values = {name: value for name, value in json.loads(card.settings).items() if name in CARD_SETTINGS}
    # A node cannot make a router run code.
    values["trust_remote_code"] &= router_settings.trust_remote_code
    settings = dataclasses.replace(router_settings, discover_models=False, **values)
    checkpoint = Checkpoint(settings, Path(folder.name))
    unpack_files(card, checkpoint)
    return Frontend(settings, checkpoint)


class CardBinding:
    """Implements `Binding` for a model that was learned from a card."""

    def __init__(self, card: pb.ModelCard, card_of_node: Callable[[str], pb.ModelCard | None]) -> None:
        """`card_of_node` takes a start id."""
        self._identity = dict(card.identity)
        self._weights = card.weights_digest
        self._card_of_node = card_of_node

    def find_weights_digest(self) -> None:
        """The card has the digest, or else the first node to load its weights gives it."""

    def check(self, status: pb.NodeStatus) -> Exclusion | None:
        card = self._card_of_node(status.start_id)
        if card is None:
            return Exclusion("unverified", "it has yet to describe its model")
        parts = {*card.identity, *self._identity}
        if unlike := sorted(part for part in parts if card.identity.get(part) != self._identity.get(part)):
            return Exclusion("config", f"it differs from the nodes that serve its name in {', '.join(unlike)}")
        weights = status.fingerprint.get("weights", "")
        self._weights = self._weights or weights
        if weights and weights != self._weights:
            return Exclusion(
                "weights",
                f"its weights (digest {weights[:12]}) are not those that serve its name ({self._weights[:12]}). "
                "To serve both, give it a --model-version of its own",
            )
        return None
