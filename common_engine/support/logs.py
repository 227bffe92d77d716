"""Formats log lines as text or as JSON, each with the name of the process that wrote it.

To add named values to a line, pass `extra={"fields": {...}}` to the logger.
"""

import json
import logging
from datetime import UTC, datetime
from typing import NamedTuple, Protocol


class LogOptions(Protocol):
    """The settings that logging needs. `common_engine.config.LogSettings` has them."""

    @property
    def log_level(self) -> str: ...

    @property
    def log_format(self) -> str: ...


class _SavedOptions(NamedTuple):
    log_level: str
    log_format: str


class _TextFormatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__(f"%(asctime)s {process:<9} %(levelname)-7s %(message)s", datefmt="%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        return super().formatMessage(record) + "".join(f" {name}={value}" for name, value in fields.items())


class _JsonFormatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "process": self._process,
            "level": record.levelname.lower(),
            "message": super().format(record),
        }
        return json.dumps(line | getattr(record, "fields", {}))


# A program that uses `LLM` never calls `configure_logging`, so its workers log only warnings.
_current_setup = ("worker", _SavedOptions(log_level="warning", log_format="text"))


def logging_setup() -> tuple[str, LogOptions]:
    """Returns the arguments with which this process called `configure_logging`, so that its workers can do the same."""
    return _current_setup


def configure_logging(process: str, settings: LogOptions) -> None:
    global _current_setup
    _current_setup = (process, _SavedOptions(settings.log_level, settings.log_format))
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(process) if settings.log_format == "json" else _TextFormatter(process))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("baton").setLevel(settings.log_level.upper())
