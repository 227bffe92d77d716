"""Finds out which transport UCX chose. It tells nothing but its log, so that goes to a file that is read here."""

import ctypes
import logging
import os
import re
import tempfile

log = logging.getLogger("baton.nixl")

# A row of a protocol table, such as `| 0..inf | zero-copy | cma/memory |`.
_LARGE_TRANSFERS = re.compile(r"\|\s*\S+\.\.inf\s*\|[^|]*\|\s*([^|]*?)\s*\|")


class UcxLog:
    """It must be made before UCX is loaded. A user's own UCX_LOG_FILE wins."""

    def __init__(self) -> None:
        self.read_transport = ""
        self._in_read_table = False
        self._libc = ctypes.CDLL(None)
        self._file = tempfile.TemporaryFile("r", errors="replace")  # noqa: SIM115
        if "UCX_LOG_FILE" not in os.environ:
            os.environ["UCX_LOG_FILE"] = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
            os.environ.setdefault("UCX_PROTO_INFO", "y")

    def catch_up(self) -> None:
        self._libc.fflush(None)  # UCX leaves its log in C's buffers
        for line in self._file.readlines():
            if " by ucp_" in line:
                self._in_read_table = "remote memory read" in line
            elif self._in_read_table and (row := _LARGE_TRANSFERS.search(line)):
                if row[1] != self.read_transport:
                    log.info(f"NIXL reads over {row[1]}.")
                self.read_transport = row[1]
            elif " UCX " in line:
                log.warning(line.partition(" UCX ")[2].strip())
