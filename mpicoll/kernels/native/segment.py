"""One ring's shared memory: this rank's `Host` record for it, and Python's part in its waits."""

import ctypes
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ...errors import MpicollError, PeerError, UnavailableError
from ...transport.cores import MISS, attended
from ...transport.family import mpi_function
from ...transport.group import RingGroup
from ...transport.topology import Topology
from ...transport.waiting import Wait
from . import geometry as layout
from . import library, mapping, regions
from .geometry import MOST_RANKS, lay_out
from .records import LINE, TILE_BYTES, TRAFFIC, WORD, Frame, Host, Pathway, words_of
from .schedules import Announcement

_SPINS = 256
_PATIENCE_NANOSECONDS, _MOST_PATIENCE = 1_500_000, 32
_COURTESY_NANOSECONDS = 44_000
"""Without it, ranks take turns at being late from the queue."""
_REGIONS = regions.current.ctypes.data
_NOTICE_SECONDS = 0.5
"""How long a rank that has abandoned a call gets to say why."""


def meeting_tree(size: int, forced_radix: int | None, is_crowded: bool) -> Topology:
    """Ranks that share cores meet directly: a tree's leaders would each need a turn on one."""
    return Topology(size, 0) if is_crowded and not forced_radix else Topology.of(size, forced_radix)


def _refuse_change() -> NoReturn:
    raise MpicollError("the arrays of an asynchronous call were changed before it was done")


class Segment:
    """Making it is collective."""

    def __init__(self, group: RingGroup) -> None:
        self.group = group
        ring, rank, size = group.ring, group.rank, group.size
        if size > MOST_RANKS:
            raise UnavailableError(f"it serves at most {MOST_RANKS} ranks on a host, not {size}")
        chunk = ring.settings.chunk
        self.geometry = geometry = lay_out(size, chunk)
        self._mapping = mapping.share(group, geometry.rank_bytes, is_sparse=True)
        base = self._mapping.address
        self.host = host = Host(rank=rank, size=size, step=1, can_pull=1)
        host.spins = 0 if ring.family.crowded else _SPINS
        # Ranks that share cores wait for each other's turns, which Python would only make longer.
        turns = min(max(size // 2, 1), _MOST_PATIENCE) if ring.family.crowded else 1
        host.patience, host.courtesy = turns * _PATIENCE_NANOSECONDS, _COURTESY_NANOSECONDS
        host.deserter, host.bell = base + layout.DESERTER, base + layout.BELL
        host.stalled_sends, host.roll = base + layout.STALLED_SENDS, base + layout.ROLL
        host.headers, host.progress = base + layout.HEADERS, base + layout.PROGRESS
        host.reports, host.verdicts = base + layout.REPORT, base + layout.VERDICT
        host.boards, host.board_bytes = base + layout.BOARDS, geometry.board_bytes
        host.slots, host.slot_bytes = geometry.slots, geometry.slot_bytes
        host.lanes, host.lane_stride = base + geometry.lanes, geometry.lane_stride
        host.rank_bytes = geometry.rank_bytes
        self._describe_process()
        ring.doorbell = self

    def bind(self, name: str) -> Any:
        """The compiled entry point `name`, for this segment."""
        return library.load().bind(name, words_of(self.host))

    def pipes_of(self, rank: int) -> int:
        """The address of the room for pipes in the part of `rank`, a number on this host."""
        return self._mapping.address + rank * self.geometry.rank_bytes + self.geometry.pipes

    def bell_of(self, rank: int) -> int:
        """The word with which compiled code's `wake_at` wakes `rank`."""
        return self.host.bell + rank % 32

    def arm(self) -> int:
        return int(self.bind("arm_bell")())

    def sleep(self, ticket: int, seconds: float) -> None:
        if self.host.closed:
            time.sleep(seconds)
        else:
            self.bind("await_bell")(ticket, time.monotonic_ns() + int(seconds * 1e9))

    def close(self) -> None:
        self.host.closed, self.host.iprobe = 1, 0
        if self.group.ring.doorbell is self:
            self.group.ring.doorbell = None
        # A call that is still under way keeps this object, and with it the mapping, until it ends.
        if not self.host.users:
            self._mapping.unmap()
            self._kept.clear()

    def _describe_process(self) -> None:
        group, host, ring = self.group, self.host, self.group.ring
        tree = meeting_tree(group.size, ring.settings.radix, ring.family.crowded)
        children = tree.children(group.rank) if tree.radix else []
        host.radix, host.child_count = tree.radix, len(children)
        host.parent = (tree.radix and tree.parent(group.rank)) or 0
        pids = [ring.family.processes[ring.members[rank].rank].pid for rank in group.ranks]
        pathways = [0] * (len(TRAFFIC) * group.size * len(Pathway._fields_))
        tables = array("q", [*pids, *children, *pathways])
        host.pids = tables.buffer_info()[0]
        host.children = host.pids + len(pids) * WORD
        host.pathways = host.children + len(children) * WORD
        depth = group.size.bit_length() + 1
        tile_bytes = depth * 2 * TILE_BYTES
        words = group.size + depth + len(Announcement._fields_)
        scratch = np.empty(LINE + tile_bytes + words * WORD, np.uint8)
        host.tiles = scratch.ctypes.data + LINE & -LINE
        host.sources = host.tiles + tile_bytes
        host.stack = host.sources + group.size * WORD
        host.own_announcement = host.stack + depth * WORD
        host.state, host.regions = ring.state.buffer_info()[0], _REGIONS
        host.main_thread, host.attended = threading.main_thread().ident or 0, id(attended)
        if (family := ring.family).is_open_to_main:
            world = family.MPI.COMM_WORLD  # Another thread may free any other in mid-wait.
            host.iprobe, host.communicator = mpi_function(family.MPI, "Iprobe"), world.handle
            host.mpi_rank, host.idle_tag = world.rank, world.Get_attr(family.MPI.TAG_UB)
        host.none, host.ellipsis, host.miss = map(id, (None, ..., MISS))
        host.list, host.tuple = id(list), id(tuple)
        host.ndarray, host.copy = id(np.ndarray), id(np.ndarray.copy)
        begin_wait, fail = self._begin_wait, ring.fail
        host.begin_wait, host.fail, host.refuse_change = map(id, (begin_wait, fail, _refuse_change))
        self._kept = [tables, scratch, begin_wait, fail]

    def _missing(self) -> Sequence[int]:
        step, ranks = self.host.step, self.group.ranks
        parts = self._mapping.view().view(np.int64).reshape(len(ranks), -1)
        flags = (parts[i, layout.header_offset(i, step) // WORD] for i in range(len(ranks)))
        late = [rank for rank, flag in zip(ranks, flags, strict=True) if flag < step]
        # With all flags up, a leader in the tree has stopped. With its own not, this rank is
        # between two meetings.
        return late if late and self.group.ring.rank not in late else self.group.ring.others

    def _begin_wait(self, address: int) -> Callable[[], None]:
        """What compiled code is to call between polls, in the wait that a `Frame` describes."""
        frame, ring, ranks = Frame.from_address(address), self.group.ring, self.group.ranks
        wait = Wait(ring, self._missing)
        deserter = ctypes.c_int64.from_address(self.host.deserter)
        calm = time.monotonic()

        def linger() -> None:
            nonlocal calm
            rest = wait.take_turn()
            frame.due, frame.sleeps = time.monotonic_ns() + int(rest * 1e9), wait.may_sleep
            if not deserter.value:
                calm = time.monotonic()
            elif time.monotonic() - calm > _NOTICE_SECONDS:
                who = ring.name(ranks[deserter.value - 1])
                ring.give_up(PeerError(f"{wait}: an exception took {who} out of a call"))

        return linger
