"""Joins this process to the table through which the nodes on a machine share its cores. csrc/core_share.h uses it."""

import ctypes
import fcntl
import functools
import mmap
import os

from common_engine.kernels.cpu import _native
from common_engine.support.errors import StartupError
from common_engine.support.resources import usable_cores


def open_core_share(path: str, own_threads: int) -> _native.CoreShare:
    table, slot = _join_table(path)
    return _native.CoreShare(ctypes.addressof(ctypes.c_char.from_buffer(table)), slot, own_threads, usable_cores())


@functools.cache
def _join_table(path: str) -> tuple[mmap.mmap, int]:
    """Returns the table and this process's slot. The file stays open, because closing it would release the slot."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        if os.fstat(descriptor).st_size not in (0, _native.CORE_TABLE_BYTES):
            raise StartupError(f"--shared-cores names {path}, which holds something else. Name a new file.")
        os.ftruncate(descriptor, _native.CORE_TABLE_BYTES)
        return mmap.mmap(descriptor, _native.CORE_TABLE_BYTES), _lock_free_slot(descriptor, path)
    except OSError as error:
        raise StartupError(f"--shared-cores names {path}, which cannot be used ({error.strerror}).") from None


def _lock_free_slot(descriptor: int, path: str) -> int:
    """A slot is held by a lock on the byte with its number, which the system releases when the process ends."""
    for slot in range(_native.CORE_TABLE_SLOTS):
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
        except (BlockingIOError, PermissionError):
            continue
        return slot
    raise StartupError(f"--shared-cores names {path}, which {_native.CORE_TABLE_SLOTS} processes use already.")
