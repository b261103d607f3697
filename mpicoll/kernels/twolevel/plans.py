"""A call as the record that compiled code runs, and the memory that its program works in."""

import ctypes
from typing import Any

import numpy as np

from ...backend import Call
from ...collectives import Collective
from ...transport.family import COLLECTIVE
from ...transport.group import RingGroup
from ..native import mapping
from ..native.geometry import whole_pages
from ..native.plans import Plans
from ..native.programs import Program
from ..native.records import HEADER_BYTES, LINE, Plan
from ..native.segment import Segment, words_of
from .network import Connection
from .planner import Planner
from .writer import Site

_MOST_PROGRAMS = 1024


class ProgramPlans(Plans):
    """Making it is collective over the host."""

    def __init__(self, segment: Segment, group: RingGroup, planner: Planner) -> None:
        super().__init__(segment)
        self._planner = planner
        self.connection = Connection(group.ring)
        self._arenas = [np.zeros(0, np.uint8)]
        self._programs: dict[Any, Program] = {}
        self._site = self._map(segment.group, group)
        self._agreement = self._compile(planner.barrier)

    def close(self) -> None:
        self._programs.clear()
        self._arenas.clear()
        self._mapping.unmap()

    def for_any_rows(self, collective: Collective) -> None:
        """A program spells out every length."""

    def _map(self, host: RingGroup, group: RingGroup) -> Site:
        planner, mates = self._planner, self._planner.placement.mates
        # Each rank's part is its flag, its slot and its share of the staging room.
        slot = 2 * HEADER_BYTES + planner.capacity
        staging = planner.staging_bytes() if len(mates) > 1 else 0
        self._mapping = mapping.share(host, whole_pages(slot + staging))
        start = self._mapping.address
        flags = {mate: start + seat * slot for seat, mate in enumerate(mates)}
        members = [group.ring.members[rank] for rank in group.ranks]
        return Site(
            [(member.rank, member.tag(COLLECTIVE)) for member in members],
            group.rank,
            flags,
            {mate: flag + HEADER_BYTES for mate, flag in flags.items()},
            range(start + len(mates) * slot, start + self._mapping.nbytes),
        )

    def _pack(self, call: Call) -> np.ndarray:
        # Calls that differ only in shape, or are made anew each time, share a program.
        key = (call.collective, call.dtype, call.reduction, call.root, call.block)
        program = self._programs.get(key) or self._compile(call)
        if len(self._programs) >= _MOST_PROGRAMS:
            self._programs.clear()
        if not call.collective.uneven:
            self._programs[key] = program
        plan = Plan(signature=call.signature, program=ctypes.addressof(program))
        plan.kept = program
        return words_of(plan)

    def _compile(self, call: Call) -> Program:
        writer = self._planner.write(self._site, call)
        words, beats = writer.pack(self._scratch)
        program = Program(
            network=ctypes.addressof(self.connection.record),
            before=0 if self._planner.is_small(call) else ctypes.addressof(self._agreement),
            steps=words.ctypes.data,
            length=len(writer.steps),
            chunks=writer.chunks,
            beats=beats,
        )
        program.kept = words
        return program

    def _scratch(self, nbytes: int) -> int:
        # Earlier programs go on using the smaller arenas, which add up to less than the last.
        if len(self._arenas[-1]) < nbytes + LINE:
            self._arenas.append(np.zeros(1 << (nbytes + LINE).bit_length(), np.uint8))
        return int(self._arenas[-1].ctypes.data) + LINE - 1 & -LINE
