"""A call as the record that compiled code runs, and the memory that its program works in."""

import ctypes
from typing import Any

import numpy as np

from ...backend import Call
from ...transport.family import COLLECTIVE
from ...transport.group import RingGroup
from ..native import mapping
from ..native.backend import parts_of
from ..native.geometry import whole_pages
from ..native.programs import Program
from ..native.records import HEADER_BYTES, LINE
from ..native.schedules import Plan
from ..native.segment import Segment, words_of
from .network import Connection
from .planner import Planner
from .writer import Site

_MOST_PROGRAMS = 1024
_NO_BLOCK = -2


class ProgramPlans:
    """Making it is collective over the host."""

    def __init__(self, segment: Segment, group: RingGroup, planner: Planner) -> None:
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

    def plan(self, call: Call) -> np.ndarray:
        """A program spells out every length, so the plan serves no other."""
        key: Any = (call.collective, call.dtype, call.reduction, call.root, call.block)
        if call.collective.uneven:
            key += tuple(parts_of(call))
        if (program := self._programs.get(key)) is None:
            if len(self._programs) >= _MOST_PROGRAMS:
                self._programs.clear()
            program = self._programs[key] = self._compile(call)
        plan = Plan(signature=call.signature, program=ctypes.addressof(program))
        plan.exact_block = _NO_BLOCK if call.collective.uneven else call.block * call.dtype.itemsize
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
