"""One API key's stored responses, from which `previous_response_id` continues a conversation.

A record holds only its own turn and the id of the one before, so a conversation's size grows with its length. It has
four lines of JSON: a header, the input items, the output items and the response. Only the header is parsed here, since
the rest may be as large as a request.
"""

from collections.abc import Iterator
from typing import NamedTuple

from common_engine.support.errors import RequestError, brief
from router.api.interface import StoredTurn
from router.state.records import Records, decode_record, encode_record


class _Record(NamedTuple):
    previous_id: str | None
    input_items: bytes
    output_items: bytes
    response: bytes


class StoredResponses:
    def __init__(self, records: Records) -> None:
        self._records = records

    def save(self, turn: StoredTurn) -> bool:
        """Returns False if it is larger than all that the key may store."""
        header = encode_record({"previous_response_id": turn.previous_id})
        data = b"\n".join([header, turn.input_items, turn.output_items, turn.response])
        has_room = self._records.make_room(len(data))
        if has_room:
            self._records.write(turn.id, data)
        return has_room

    def response(self, response_id: str) -> bytes:
        return self._require(response_id).response

    def input_items(self, response_id: str) -> bytes:
        return self._require(response_id).input_items

    def delete(self, response_id: str) -> None:
        if self._records.read(response_id) is None:
            raise _not_found(response_id)
        self._records.delete(response_id)

    def turns(self, last_id: str) -> Iterator[bytes]:
        """Yields the turns up to this response, the newest first, and renews each.

        A turn is two lines, with the arrays of its input items and of its output items.
        """
        response_id: str | None = last_id
        while response_id is not None:
            record = self._read(response_id)
            if record is None:
                subject = "response" if response_id == last_id else "conversation's earlier response"
                message = f"The {subject} {brief(response_id)} was not stored, has expired or was deleted."
                raise RequestError(message, "previous_response_id", code="previous_response_not_found")
            self._records.touch(response_id)
            yield record.input_items + b"\n" + record.output_items
            response_id = record.previous_id

    def _require(self, response_id: str) -> _Record:
        record = self._read(response_id)
        if record is None:
            raise _not_found(response_id)
        return record

    def _read(self, response_id: str) -> _Record | None:
        data = self._records.read(response_id)
        if data is None:
            return None
        header, *lines = data.split(b"\n")
        return _Record(decode_record(header)["previous_response_id"], *lines)


def _not_found(response_id: str) -> RequestError:
    return RequestError(f"The response {brief(response_id)} does not exist.", status=404, code="not_found")
