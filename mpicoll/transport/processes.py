"""What Linux's /proc tells of a process: who it is, how many cores it has, and that it died."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

_STATE, _FLAGS, _START_TIME = 0, 6, 19
_EXITING = 0x4
"""Linux's PF_EXITING. It is set before the memory is freed, which can take seconds."""
_FRESH_FOR = 0.1
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

was_crowded = False
"""A communicator of a few ranks cannot tell by itself how many others share their cores."""


class Quota(NamedTuple):
    """A cgroup's limit on the CPU time of all its processes."""

    cgroup: int
    cores: float


class Process(NamedTuple):
    pid: int
    started: bytes | None
    """Tells the process from a later one with the same id."""
    boot: str
    namespace: int
    cores: frozenset[int]
    quotas: tuple[Quota, ...]
    was_crowded: bool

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
    started = status[_START_TIME] if status else None
    return Process(os.getpid(), started, *_whereabouts(), cores, _own_quotas(), was_crowded)


def are_crowded(neighbours: Sequence[Process]) -> bool:
    """Whether these processes of one machine cannot all run at once."""
    # Launchers pin ranks, so only the union of the masks tells how many cores they have.
    cores = frozenset().union(*(each.cores for each in neighbours))
    sharers = Counter(quota for each in neighbours for quota in each.quotas)
    if len(neighbours) > len(cores) or any(each.was_crowded for each in neighbours):
        return True
    return any(count > quota.cores for quota, count in sharers.items())


@cache
def _own_quotas() -> tuple[Quota, ...]:
    return tuple(_quotas())


def _quotas() -> Iterator[Quota]:
    """Those of this process's cgroup and of all above it, in either version of cgroups."""
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text(errors="surrogateescape").splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            # A container may see its own cgroup as the root, and yet be told the whole name.
            for place in (own := Path(name.lstrip("/")), *own.parents):
                folder = _CGROUP_ROOT / controllers / place
                with suppress(OSError, ValueError):
                    text = " ".join((folder / file).read_text() for file in files)
                    limit, period = map(int, text.split())
                    if limit > 0:
                        yield Quota(folder.stat().st_ino, limit / period)


@cache
def _whereabouts() -> tuple[str, int]:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return boot, os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return os.urandom(16).hex(), 0


def _status(pid: int) -> list[bytes] | None:
    # The main thread's file. QEMU makes up a process's own `stat`, with another start time.
    try:
        return Path(f"/proc/{pid}/task/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
