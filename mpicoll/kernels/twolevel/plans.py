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
from ..native.programs import HEAD_WORDS, Program
from ..native.records import HEADER_BYTES, LINE, WORD
from ..native.schedules import Plan
from ..native.segment import Segment, words_of
from .lengths import Outline, longest_in_class, outline
from .network import Connection
from .planner import Planner
from .writer import Site

_MOST_PROGRAMS = 1024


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
        for each in self._mappings:
            each.unmap()

    def _map(self, host: RingGroup, group: RingGroup) -> Site:
        planner, mates = self._planner, self._planner.placement.mates
        # A rank's part is its flag, its slot and its room. Only the page with the flags is there
        # from the start. Any other lands on the NUMA node of the rank that first writes to it.
        slot = whole_pages(2 * HEADER_BYTES + planner.capacity)
        room = whole_pages(planner.staging_bytes()) if len(mates) > 1 else 0
        parts = mapping.share(host, slot + room, is_sparse=True)
        self._mappings, staging = [parts], range(0)
        if room:
            self._mappings.append(common := mapping.share(host, room, is_sparse=True))
            staging = range(common.address, common.address + common.nbytes)
        flags = {mate: parts.address + seat * (slot + room) for seat, mate in enumerate(mates)}
        members = [group.ring.members[rank] for rank in group.ranks]
        return Site(
            [(member.rank, member.tag(COLLECTIVE)) for member in members],
            flags,
            {mate: flag + HEADER_BYTES for mate, flag in flags.items()},
            {mate: range(flag + slot, flag + slot + room) for mate, flag in flags.items()},
            staging,
        )

    def plan(self, call: Call) -> np.ndarray:
        """The `Plan` for `call` and all of its size class."""
        dtype = call.dtype if call.reduction else None
        key = (call.collective, dtype, call.reduction, call.root, longest_in_class(call))
        if (program := self._programs.get(key)) is None:
            if len(self._programs) >= _MOST_PROGRAMS:
                self._programs.clear()
            rank = self._planner.placement.rank
            program = self._programs[key] = self._compile(outline(call, rank))
        parts = np.array(parts_of(call), np.int64)
        plan = Plan(call.signature, ctypes.addressof(program))
        plan.block, plan.parts = call.block * call.dtype.itemsize, parts.ctypes.data
        plan.kept = program, parts
        return words_of(plan)

    def _compile(self, call: Outline) -> Program:
        writer = self._planner.write(self._site, call)
        words, terms = writer.pack(self._scratch)
        program = Program(
            network=ctypes.addressof(self.connection.record),
            before=0 if self._planner.is_small(call) else ctypes.addressof(self._agreement),
            words=words.ctypes.data,
            steps=words.ctypes.data + (HEAD_WORDS + len(self._site.flags)) * WORD,
            length=len(writer.steps),
            terms=terms.ctypes.data,
            term_count=len(terms),
            varies=call.collective.uneven or call.is_mapped,
        )
        program.kept = [words, terms]
        if not call.is_mapped and self._planner.can_use_mapped(call):
            program.kept.append(mapped := self._compile(call._replace(is_mapped=True)))
            first, second, *_ = self._site.flags.values()
            program.mapped = ctypes.addressof(mapped)
            program.origins, program.origin_stride = first + WORD, second - first
        return program

    def _scratch(self, nbytes: int) -> int:
        # Earlier programs go on using the smaller arenas, which add up to less than the last.
        if len(self._arenas[-1]) < nbytes + LINE:
            self._arenas.append(np.zeros(1 << (nbytes + LINE).bit_length(), np.uint8))
        return int(self._arenas[-1].ctypes.data) + LINE - 1 & -LINE
