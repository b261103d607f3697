"""Recognising a process, and seeing that it has died, through Linux's /proc."""

import os
import time
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

_STATE, _FLAGS, _START_TIME = 0, 6, 19
_EXITING = 0x4
"""Linux's PF_EXITING. It is set before the memory is freed, which can take seconds."""
_FRESH_FOR = 0.1


class Process(NamedTuple):
    pid: int
    started: bytes | None
    """Tells the process from a later one with the same id."""
    boot: str
    namespace: int
    cores: frozenset[int]

    def shares_kernel(self) -> bool:
        return self.boot == _whereabouts()[0]

    def is_visible(self) -> bool:
        """Whether `pid` means this process here."""
        return (self.boot, self.namespace) == _whereabouts()

    def has_died(self) -> bool:
        """False also where that cannot be seen from here."""
        if not self.is_visible() or self.started is None:
            return False
        return _has_died(self.pid, self.started, time.monotonic() // _FRESH_FOR)


@lru_cache(maxsize=1024)
def _has_died(pid: int, started: bytes, moment: float) -> bool:
    """Cached for a moment, as thousands of pending messages may each ask."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        return False
    if (status := _status(pid)) is None:
        return False
    ending = bool(int(status[_FLAGS]) & _EXITING)
    return ending or status[_STATE] in b"ZX" or status[_START_TIME] != started


def identify() -> Process:
    status = _status(os.getpid())
    cores = frozenset(os.sched_getaffinity(0))
    return Process(os.getpid(), status[_START_TIME] if status else None, *_whereabouts(), cores)


@cache
def _whereabouts() -> tuple[str, int]:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return boot, os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return os.urandom(16).hex(), 0


def _status(pid: int) -> list[bytes] | None:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
