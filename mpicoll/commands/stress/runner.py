"""A stress run: all ranks draw the same steps from the seed, and each draws its own timing.

A rank only ever waits for a step that it has already made, so no run can deadlock by itself.
"""

import os
import reprlib
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from unittest.mock import patch

from ...communicator import Communicator
from .drills import Drill, random_case
from .episodes import EPISODES

_RINGS = 4
_DRILLS_PER_RING = 8
_MOST_IN_FLIGHT = 6
_SMALL_CHUNK = 256
# The chance of each, in one step.
_NEW_RING, _NEW_DRILL, _EPISODE = 1 / 2000, 1 / 100, 1 / 100
_REPEAT, _ASYNCHRONOUS, _DELAY = 1 / 2, 1 / 4, 1 / 500
_DELAYS = 10e-6, 10e-3
"""From too short to notice to long enough for the others to fall asleep."""


@dataclass
class _Ring:
    comm: Communicator | None
    """None on a rank that is not a member."""
    most_bytes: int
    drills: dict[int, Drill | None] = field(default_factory=dict)


class Run:
    def __init__(
        self, world: Communicator, seed: int, most_bytes: int, on_fault: Callable[[str], None]
    ) -> None:
        self.counts: Counter[str] = Counter()
        """What this rank has done."""
        self._world, self._most_bytes, self._on_fault = world, most_bytes, on_fault
        self._shared, self._own = Random(seed), Random(f"{seed} {world.rank}")
        self._in_flight: dict[Drill, int] = {}
        self._rings = [_Ring(world, most_bytes)]
        self._rings += [self._new_ring() for _ in range(_RINGS)]

    def perform(self, operations: int) -> None:
        """Make the calls, check each, and close the rings."""
        shared, ring, slot = self._shared, self._rings[0], 0
        for step in range(operations):
            if shared.random() < _NEW_RING:
                self._close(self._rings.pop(shared.randrange(1, len(self._rings))))
                self._rings.append(ring := self._new_ring())
            if shared.random() >= _REPEAT:
                ring, slot = shared.choice(self._rings), shared.randrange(_DRILLS_PER_RING)
            if self._own.random() < _DELAY:
                time.sleep(_DELAYS[0] * (_DELAYS[1] / _DELAYS[0]) ** self._own.random())
            if shared.random() < _EPISODE:
                self._episode(ring, step)
            else:
                self._drill(ring, slot, step)
        for ring in self._rings:
            self._close(ring)

    def _drill(self, ring: _Ring, slot: int, step: int) -> None:
        if self._shared.random() < _NEW_DRILL or slot not in ring.drills:
            case = random_case(self._shared, self._world.size, ring.most_bytes)
            ring.drills[slot] = Drill(case, ring.comm, step) if ring.comm else None
        if (drill := ring.drills[slot]) is None:
            return
        self._finish(drill)
        # One rank's blocking call has to meet another's asynchronous one.
        asynchronous = self._own.random() < _ASYNCHRONOUS
        self._in_flight[drill] = step
        drill.start(asynchronous, step)
        self.counts[drill.case.call] += 1
        self.counts["asynchronous"] += asynchronous
        if not asynchronous:
            self._finish(drill)
        while len(self._in_flight) > self._own.randint(0, _MOST_IN_FLIGHT):
            self._finish(self._own.choice(list(self._in_flight)))

    def _finish(self, drill: Drill) -> None:
        if (step := self._in_flight.pop(drill, None)) is not None and (fault := drill.finish()):
            self._on_fault(f"operation {step}, {drill.case.id} on {drill.comm!r}: {fault}")

    def _episode(self, ring: _Ring, step: int) -> None:
        episode = self._shared.choice(EPISODES)
        if ring.comm is not None:
            found, expected = episode(ring.comm, step)
            self.counts[episode.__name__] += 1
            if found != expected:
                self._on_fault(
                    f"operation {step}, {episode.__name__} on {ring.comm!r}: "
                    f"found {reprlib.repr(found)}, expected {reprlib.repr(expected)}"
                )

    def _new_ring(self) -> _Ring:
        world, shared = self._world, self._shared
        members = shared.sample(range(world.size), shared.randint(min(2, world.size), world.size))
        makers: list[Callable[[], Communicator | None]] = [
            world.dup,
            lambda: world.split(0, -world.rank),
            lambda: world.split(world.rank % 2 if world.size > 2 else 0),
            lambda: world.subgroup(members),
        ]
        make = shared.choice(makers)
        self.counts["rings"] += 1
        if shared.random() < 0.5:
            return _Ring(make(), self._most_bytes)
        # With small chunks, small arrays take the paths of large ones.
        with patch.dict(os.environ, MPICOLL_CHUNK_BYTES=str(_SMALL_CHUNK)):
            return _Ring(make(), min(self._most_bytes, 64 * _SMALL_CHUNK))

    def _close(self, ring: _Ring) -> None:
        for drill in [drill for drill in self._in_flight if drill.comm is ring.comm]:
            self._finish(drill)
        if ring.comm is not None and ring.comm is not self._world:
            ring.comm.close()
