"""How a connection between two hosts begins: each end proves that it holds the cluster token, without sending it.

Until that proof, an end reads only a fixed number of bytes, and parses none of them.
"""

import hmac
import secrets
import socket

from common_engine.executor.multiproc.channel import Channel
from common_engine.protocol.membership import ClusterToken

HANDSHAKE_SECONDS = 10.0
_NONCE_BYTES = 32
_PROOF_BYTES = 32
# While a token is rotated, a host holds several, and any of them will do.
_MAX_TOKENS = 8


class WrongToken(Exception):
    """The other end has answered, but with no proof that this end accepts."""


def authenticate(connection: socket.socket, token: ClusterToken, *, is_leader: bool) -> Channel:
    """Raises WrongToken, or an OSError if the other end does not answer. The socket is left with a timeout."""
    connection.settimeout(HANDSHAKE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    channel = Channel(connection)
    tokens = token().encode().split()[:_MAX_TOKENS]
    own_nonce = secrets.token_bytes(_NONCE_BYTES)
    connection.sendall(own_nonce)
    other_nonce = _receive(channel, _NONCE_BYTES)
    # A proof names its sender's side, so that it cannot be sent back.
    own_side, other_side = (b"leader", b"follower") if is_leader else (b"follower", b"leader")
    own_proofs = _proofs(tokens, own_side + own_nonce + other_nonce)
    expected = _proofs(tokens, other_side + other_nonce + own_nonce)
    padded_proofs = b"".join(own_proofs).ljust(_MAX_TOKENS * _PROOF_BYTES, b"\0")
    # The leader answers anyone, so it gives no proof to a stranger, who could use it to guess at the token.
    if not is_leader:
        connection.sendall(padded_proofs)
    received = _receive(channel, len(padded_proofs))
    offered = [received[start : start + _PROOF_BYTES] for start in range(0, len(received), _PROOF_BYTES)]
    is_proven = any(hmac.compare_digest(theirs, ours) for theirs in offered for ours in expected)
    if is_leader:
        connection.sendall(padded_proofs if is_proven else bytes(len(padded_proofs)))
    if not is_proven:
        raise WrongToken
    return channel


def _proofs(tokens: list[bytes], challenge: bytes) -> list[bytes]:
    return [hmac.digest(token, challenge, "sha256") for token in tokens]


def _receive(channel: Channel, size: int) -> bytes:
    data = channel.receive_exactly(size)
    if data is None:
        raise ConnectionError("the connection was closed")
    return bytes(data)
