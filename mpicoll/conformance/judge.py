"""Running one case on the backend and on the reference, as one rank sees it."""

import time
import zlib
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..arrays import as_bytes
from ..arrays.memory import Memory
from ..communicator import Communicator
from ..kernels.device.memory import DeviceMemory
from . import tolerance
from .cases import LOCATIONS, MANY, MESSAGES, Setting
from .compare import Fault, difference, plain
from .trial import Observation, perform, start_call

_LATENESS = 0.02
"""Seconds by which one rank is late for a barrier."""


class Judge:
    """Making it runs the reference. Only `try_backend` touches the backend."""

    def __init__(self, setting: Setting, reference: Communicator, *, serially: bool) -> None:
        """With `serially` the serial oracle stands in for the reference, which is under test."""
        self._setting, self._reference = setting, reference
        self._observations: list[Observation] = []
        self._sources = setting.collective.sources(reference.rank, setting.size, setting.root)
        rounds = range(setting.case.rounds)
        truth = partial(setting.serial_result, reference.rank) if serially else self._by_reference
        self._expected = [truth(round) for round in rounds]

    def try_backend(self, tested: Communicator, memory: Memory, exact_order: bool) -> list[Fault]:
        """Make the case's calls on the backend, and compare."""
        setting, case = self._setting, self._setting.case
        faults = []
        began = time.monotonic()
        if case.call == "barrier":
            # The late rank starts to wait only once every rank has read its clock.
            self._reference.barrier()
            time.sleep(_LATENESS * (tested.rank == tested.size - 1))
        # Each case is checked as the first call of its kind, and again from the plan cache.
        tested._engine.cache.clear()
        passes = range(2 if case.rounds == 1 else 1)
        self._observations = [each for _ in passes for each in perform(setting, tested, memory)]
        if case.call == "barrier" and time.monotonic() - began < _LATENESS:
            faults.append(Fault("it left the barrier before the last rank had entered"))
        # In the exact order, mpicoll's own device backends give the very NaN, too.
        has_latitude = not (exact_order and isinstance(memory, DeviceMemory))
        for turn, (result, damage) in enumerate(self._observations):
            excused, round = None, turn % case.rounds
            if case.collective.reduces and self._sources and has_latitude:
                operands = partial(self._operands, round)
                excused = tolerance.excuse(setting.dtype, case.op, exact_order, operands)
            wrong = difference(result, self._expected[round], excused)
            faults += self._numbered(turn, [wrong, *damage])
            if faults and case.rounds == 1:
                break
        return faults

    def digest(self) -> int | None:
        """A checksum of the results, if all ranks of the ring must have the same."""
        collective = self._setting.collective
        differ = collective.splits or collective.to_root or collective.prefix is not None
        if differ or self._setting.case.call in MESSAGES:
            return None
        checksum = 0
        for result, _ in self._observations:
            if result is not None:
                checksum = zlib.crc32(as_bytes(plain(result)).data, checksum)
        return checksum

    def compare_ranks(self) -> list[Fault]:
        """Where this rank's results differ from those of the ring's first rank. Collective."""
        faults = []
        for round, (result, _) in enumerate(self._observations):
            first = self._reference.broadcast(result)
            unequal = difference(result, first, how="differ from those of the ring's first rank")
            faults += self._numbered(round, [unequal])
        return faults

    def _by_reference(self, round: int) -> Any:
        setting, reference = self._setting, self._reference
        x = setting.values(reference.rank, round)
        if setting.case.call == MANY:
            return reference.allreduce(x, setting.case.op)
        result = start_call(setting, reference, x, None, None)()
        return result[0] if setting.case.call in LOCATIONS else result

    def _operands(self, round: int) -> list[np.ndarray]:
        setting = self._setting
        inputs = [setting.values(rank, round) for rank in self._sources]
        if not setting.collective.splits:
            return inputs
        cuts = np.cumsum([setting.rows(0, rank) for rank in range(setting.size - 1)], dtype=int)
        return [np.split(x, cuts, setting.case.axis)[self._reference.rank] for x in inputs]

    def _numbered(self, round: int, faults: list[Fault | None]) -> list[Fault]:
        number = round if self._setting.case.rounds > 1 or round else None
        return [replace(fault, round=number) for fault in faults if fault is not None]
