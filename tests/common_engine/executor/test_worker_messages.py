import json
import pickle
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest

from common_engine.executor.multihost.handshake import WrongToken, authenticate
from common_engine.executor.multiproc.messages import Call, Reply, decode, encode
from common_engine.support.errors import StartupError


def through_the_wire(message):
    return decode(bytearray(encode(message)))


def framed(value):
    text = json.dumps(value).encode()
    return struct.pack("<Q", len(text)) + text


def test_plain_values_keep_their_types():
    call = Call(3, False, "open", ([1, (2, "é")], b"\0abc", float("inf"), 2**70), {"rows": {4: [None, True]}})
    assert repr(through_the_wire(call)) == repr(call)


def test_arrays_arrive_aligned_and_writable_whatever_their_layout():
    arrays = [np.arange(3, dtype=np.uint8), np.arange(6.0).reshape(2, 3).T, np.zeros((0, 4), np.int32)]
    for sent, received in zip(arrays, through_the_wire(arrays), strict=True):
        np.testing.assert_array_equal(received, sent, strict=True)
        assert received.flags.aligned
        assert received.flags.writeable


def test_an_error_keeps_its_message_and_whether_it_is_the_users_to_fix():
    errors = [through_the_wire(Reply(1, error=kind("why"))).error for kind in (StartupError, OSError)]
    assert [(type(error), str(error)) for error in errors] == [(StartupError, "why"), (RuntimeError, "why")]


def test_a_class_that_is_not_declared_is_not_sent():
    with pytest.raises(TypeError, match="Fraction cannot be sent"):
        encode([Fraction(1, 2)])


@pytest.mark.parametrize(
    "data",
    [pickle.dumps(Fraction(1, 2)), b"", framed({"Fraction": [1, 2]}), framed({"array": ["O", [1], [0, 8]]}) + bytes(8)],
    ids=["a pickle", "nothing", "an undeclared class", "an array of objects"],
)
def test_nothing_but_the_declared_types_is_built_from_a_message(data):
    with pytest.raises(ValueError):  # noqa: PT011 (the message is that of whichever parser gives up first)
        decode(bytearray(data))


def shake_hands(leader_tokens, follower_tokens):
    """Returns whether each side has accepted the other."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        ThreadPoolExecutor(2) as threads,
        socket.create_connection(listener.getsockname()) as follower,
        listener.accept()[0] as leader,
    ):
        sides = [
            threads.submit(authenticate, leader, lambda: leader_tokens, is_leader=True),
            threads.submit(authenticate, follower, lambda: follower_tokens, is_leader=False),
        ]
        return [not isinstance(side.exception(), WrongToken) and bool(side.result()) for side in sides]


@pytest.mark.parametrize(
    ("leader", "follower", "is_accepted"), [("a", "a", True), ("new old", "old", True), ("a", "b", False)]
)
def test_hosts_accept_each_other_only_if_they_share_a_token(leader, follower, is_accepted):
    assert shake_hands(leader, follower) == [is_accepted, is_accepted]
