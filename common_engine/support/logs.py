"""Log lines that say which process wrote them, as text or as JSON. `extra={"fields": ...}` adds named values."""

import json
import logging
from datetime import UTC, datetime

from common_engine.config import LogSettings


class _TextLines(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__(f"%(asctime)s {process:<9} %(levelname)-7s %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        return super().formatMessage(record) + "".join(f" {name}={value}" for name, value in fields.items())


class _JsonLines(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "process": self._process, "level": record.levelname.lower()}
        return json.dumps(line | {"message": super().format(record)} | getattr(record, "fields", {}))


_setup = [("worker", LogSettings(log_level="warning"))]


def logging_setup() -> tuple[str, LogSettings]:
    """The arguments with which this process's logging was configured, for its workers."""
    return _setup[0]


def configure_logging(process: str, settings: LogSettings) -> None:
    _setup[0] = process, LogSettings(**settings.shared_with(LogSettings))
    handler = logging.StreamHandler()
    handler.setFormatter((_JsonLines if settings.log_format == "json" else _TextLines)(process))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("baton").setLevel(settings.log_level.upper())
