"""Binds the router's model name to one set of weights, and excludes the nodes that run anything else."""

import logging
import re
import threading
from typing import Literal, NamedTuple, Protocol

from common_engine.checkpoint.files import Checkpoint
from common_engine.frontend.model_identity import config_digest, tokenizer_digest, weights_origin
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.fingerprint import random_weights_digest, weights_digest
from common_engine.support.errors import StartupError, first_line
from router.config import RouterSettings

log = logging.getLogger("baton.router")

_RANDOM_WEIGHTS = frozenset(random_weights_digest(device) for device in ("cpu", "cuda"))


class Exclusion(NamedTuple):
    """The reason why a node gets no requests from this router."""

    # A node is "unverified" only while the router is still finding the digest of its own weights.
    kind: Literal["weights", "config", "tokenizer", "adapter", "unverified"]
    reason: str


class Binding(Protocol):
    """Decides which nodes run a model."""

    def find_weights_digest(self) -> None:
        """Does any slow work that `check` depends on. It is called once, in a thread."""

    def check(self, status: pb.NodeStatus) -> Exclusion | None: ...


class ModelBinding:
    """The binding comes from the router's own files, so it holds whichever nodes happen to be alive."""

    def __init__(self, settings: RouterSettings, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._tokenizer_digest = tokenizer_digest(checkpoint)
        self._config_digest = config_digest(checkpoint)
        self._origin = weights_origin(checkpoint)
        self._weights: frozenset[str] = frozenset()  # Nodes may have these digests. It is empty until they are known.
        self._is_finding_digest = False
        self._digest_wanted = threading.Event()
        if settings.load_format == "dummy":
            self._weights = _RANDOM_WEIGHTS
        elif settings.weights_digest:
            self._weights = frozenset([_checked_digest(settings.weights_digest)])
        elif self._origin:
            self._is_finding_digest = True
        else:
            raise StartupError(
                f"{settings.model} does not hold the model's weights, so the router cannot tell which nodes serve it. "
                "Give it the whole folder, or the --weights-digest that a node logs when it is ready."
            )

    def find_weights_digest(self) -> None:
        """Hashes the weights, or asks the hub for their checksums. That can take minutes, so it needs a thread."""
        if not self._is_finding_digest:
            return
        # A folder may change, so it is hashed at once. A commit cannot change, and a node that runs it usually reports
        # its digest first, so the hub is asked only when a node cannot be judged otherwise.
        if self._checkpoint.commit:
            self._digest_wanted.wait()
        try:
            digest = weights_digest(self._checkpoint.weight_checksums())
            if weights_origin(self._checkpoint) != self._origin:
                raise StartupError("They changed while they were read.")
            self._weights = frozenset([digest])
        except (StartupError, OSError) as error:
            log.warning(
                f"Cannot find the digest of the model's weights ({first_line(error).rstrip('.')}). "
                "Nodes are excluded until one reports the very commit or files that this router was given."
            )
        finally:
            self._is_finding_digest = False

    def check(self, status: pb.NodeStatus) -> Exclusion | None:
        """Returns None if the node may serve the model, or if it is still starting and nothing rules it out yet."""
        weights = status.fingerprint.get("weights")
        has_our_origin = bool(self._origin) and status.weights_origin == self._origin
        if weights and not self._weights and has_our_origin and weights not in _RANDOM_WEIGHTS:
            # The node has hashed the very files that this router was given.
            self._weights = frozenset([weights])
        known = self._weights  # Another thread may set it, so it is read only once.
        if weights and known and weights not in known:
            return Exclusion("weights", self._explain_weights(status, weights))
        if status.tokenizer_digest != self._tokenizer_digest:
            return Exclusion("tokenizer", f"its model ({status.model}) has another tokeniser than the router's")
        # The previous release does not report its config.
        if status.config_digest and status.config_digest != self._config_digest:
            others = "or other options for images, audio or pooling"
            return Exclusion(
                "config", f"its model ({status.model}) has another config.json than the router's, {others}"
            )
        if weights and not known:
            self._digest_wanted.set()
            if self._is_finding_digest or self._weights:
                return Exclusion("unverified", "the router is still finding the digest of its own weights")
            return Exclusion("weights", self._explain_weights(status, weights))
        return None

    def _explain_weights(self, status: pb.NodeStatus, weights: str) -> str:
        if weights in _RANDOM_WEIGHTS:
            return "its weights are random, and the router was not given --load-format dummy"
        if self._weights == _RANDOM_WEIGHTS:
            return "its weights are real, and the router was given --load-format dummy"
        theirs = _describe(status.model, status.commit, weights)
        ours = _describe(self._checkpoint.source.model, self._checkpoint.commit, min(self._weights, default=""))
        return f"its weights ({theirs}) are not the router's ({ours})"


def _checked_digest(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", text):
        raise StartupError("--weights-digest must be the 64 hexadecimal digits that a node logs when it is ready.")
    return text


def _describe(model: str, commit: str | None, weights: str) -> str:
    text = f"{model} at commit {commit[:12]}" if commit else model
    return f"{text}, digest {weights[:12]}" if weights else text
