"""One API key's batches, and the queue of all that have not ended.

Any router may answer for a batch while another runs it. So no record is ever read, changed and written back. Each
event has a record of its own, and a batch's description is the sum of those: `batch` for its creation, `progress`,
`cancel`, and `end`. The results of its rows are saved in `part` records until it ends.
"""

import secrets
import time
from typing import NamedTuple

from common_engine.support.errors import RequestError, brief
from router.api.interface import Json
from router.state.records import Records
from router.state.stores import StateStore

_QUEUE = "batch-queue"
_COMPLETION_WINDOW_SECONDS = 24 * 3600
_MAX_QUEUED_PER_KEY = 100


class QueuedBatch(NamedTuple):
    tenant: str
    id: str

    @property
    def record_name(self) -> str:
        return f"{self.id}.{self.tenant}"


def queued_batches(store: StateStore) -> list[QueuedBatch]:
    """Returns every key's batches that have not ended, the oldest first."""
    names = (entry.name.partition(".") for entry in store.entries(_QUEUE))
    return [QueuedBatch(tenant, batch_id) for batch_id, _, tenant in names]


class StoredBatches:
    def __init__(self, store: StateStore, records: Records, tenant: str, lifetime: float) -> None:
        self._store = store
        self._records = records
        self._tenant = tenant
        self._lifetime = lifetime

    def create(self, input_file_id: str, endpoint: str, metadata: Json | None) -> Json:
        """Returns OpenAI's batch object."""
        if sum(batch.tenant == self._tenant for batch in queued_batches(self._store)) >= _MAX_QUEUED_PER_KEY:
            message = f"The API key has reached the limit of {_MAX_QUEUED_PER_KEY} batches that have not ended."
            raise RequestError(message, status=429, code="too_many_batches")
        self._records.check_room(0)
        batch_id = f"batch_{secrets.token_hex(16)}"
        now = int(time.time())
        description = {
            "id": batch_id,
            "object": "batch",
            "endpoint": endpoint,
            "input_file_id": input_file_id,
            "completion_window": "24h",
            "status": "validating",
            "created_at": now,
            # A batch must end well before its first results would expire.
            "expires_at": now + int(min(_COMPLETION_WINDOW_SECONDS, self._lifetime / 2)),
            "request_counts": {"total": 0, "completed": 0, "failed": 0},
            "metadata": metadata,
        }
        self._records.write_json(f"batch.{batch_id}", description)
        self._store.write(_QUEUE, QueuedBatch(self._tenant, batch_id).record_name, b"")
        return description

    def ids(self) -> list[str]:
        """The oldest comes first."""
        return [name.removeprefix("batch.") for name in self._records.names("batch.")]

    def describe(self, batch_id: str) -> Json:
        description = self._records.read_json(f"batch.{batch_id}")
        if description is None:
            raise RequestError(f"The batch {brief(batch_id)} does not exist.", status=404, code="not_found")
        for event in ("progress", "cancel", "end"):
            description |= self._records.read_json(f"{event}.{batch_id}") or {}
        return description

    def cancel(self, batch_id: str) -> Json:
        status = self.describe(batch_id)["status"]
        if status in ("validating", "in_progress"):
            self._records.write_json(f"cancel.{batch_id}", {"status": "cancelling", "cancelling_at": int(time.time())})
        elif status not in ("cancelling", "cancelled"):
            raise RequestError(f"The batch cannot be cancelled, as its status is {status}.", code="batch_has_ended")
        return self.describe(batch_id)

    def save_progress(self, batch_id: str, fields: Json) -> None:
        self._records.write_json(f"progress.{batch_id}", fields)

    def write_part(self, batch_id: str, part_id: str, data: bytes) -> None:
        self._records.write(f"part.{batch_id}.{part_id}", data)

    def check_room(self) -> None:
        self._records.check_room(0)

    def part_names(self, batch_id: str) -> list[str]:
        return self._records.names(f"part.{batch_id}.")

    def read_part(self, name: str) -> bytes:
        data = self._records.read(name)
        if data is None:
            raise RequestError("Another router has ended the batch.", status=503)
        return data

    def end(self, batch_id: str, fields: Json) -> bool:
        """Returns False, and changes nothing, if another router has ended the batch while this one was frozen."""
        if self._records.read(f"end.{batch_id}") is not None:
            return False
        self._records.write_json(f"end.{batch_id}", fields)
        return True

    def dequeue(self, batch_id: str) -> None:
        for name in self.part_names(batch_id):
            self._records.delete(name)
        self._store.delete(_QUEUE, QueuedBatch(self._tenant, batch_id).record_name)
