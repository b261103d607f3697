"""What `shm` and `twolevel` share: a host's segment, and plans that compiled code runs."""

import ctypes
import platform
import sysconfig
from collections.abc import Callable
from functools import cache, cached_property, partial
from math import prod
from typing import Any, NoReturn

import numpy as np

from ... import arrays
from ...arrays.frameworks import Torch
from ...backend import Call, Support
from ...collectives import Collective, Shape
from ...dtypes import BOOL, REDUCTIONS, DType
from ...errors import MpicollError, UnavailableError
from ...transport.cores import MISS
from ...transport.group import RingGroup
from ..channel import LATE, Channel, Early, Lists, barrier_call, call_from
from ..prepared import ANNOUNCED_WORDS, MOST_AXES, PlanCache
from ..routing import NOTE_WORDS, PART_WORDS, size_class
from ..strings import BYTE, Carrier, cut
from ..summation import Summation
from . import kernel_names, library, mapping, mpi4py_calls, regions, tensors
from .geometry import whole_pages
from .link import open_pipes
from .schedules import SIZE_CLASSES, PlanTable, Workspace
from .segment import Segment, words_of

LARGE_BYTES = 64 << 10
"""The size from which a call can make use of `comm.empty` arrays."""
_PROCESSORS = ("x86_64", "aarch64")
_MOST_SCHEDULES = 1024


class NativeBackend(Channel):
    """A subclass names the collectives that it runs, and makes a `Plan` for each call."""

    @classmethod
    def probe(cls) -> None:
        if platform.machine() not in _PROCESSORS:
            raise UnavailableError(f"it needs {' or '.join(_PROCESSORS)}, not {platform.machine()}")
        if sysconfig.get_config_var("Py_GIL_DISABLED"):
            raise UnavailableError("it needs a build of Python that has the GIL")
        library.load()
        arrays.accelerators[Torch] = tensors.accelerate

    def __init__(self, group: RingGroup, segment: Segment) -> None:
        super().__init__(group)
        self._segment = segment
        self._schedules: dict[tuple[Any, ...], PlanTable] = {}
        size = group.size
        lengths = {"shape": MOST_AXES, "result": MOST_AXES, "announced": ANNOUNCED_WORDS}
        lengths |= {"counts": size, "rows": size, "parts": PART_WORDS * size}
        lengths |= {"told": NOTE_WORDS * size, "heard": NOTE_WORDS * size}
        self._room = room = np.zeros(sum(lengths.values()), np.int64)
        self._work = work = Workspace(ctypes.addressof(segment.host), group.rank, size)
        work.new_array = tensors.numpy_function(tensors.NEW_FROM_DESCR)
        work.text, work.true, work.exception = map(id, (str, True, Exception))
        self._words, self._views, start, base = words_of(work), {}, 0, room.ctypes.data
        for name, length in lengths.items():
            self._views[name] = room[start : start + length]
            setattr(work, name, base + start * room.itemsize)
            start += length
        self._attempt = library.load().bind("attempt", self._words)

    def plan(self, call: Call) -> np.ndarray:
        """The `Plan` for `call`, which holds all that it refers to."""
        raise NotImplementedError

    def supports(self, collective: Collective, dtype: DType, reduction: str | None) -> Support:
        if reduction is not None and not kernel_names.is_compiled(dtype, reduction):
            return Support(None, f"it has no kernel for {reduction!r} of {dtype}")
        return super().supports(collective, dtype, reduction)

    def open(self) -> None:
        open_pipes(self._segment)

    def agree(self, signature: int) -> bool:
        if (agreed := self._agree(signature)) is None:
            self._refuse()
        return bool(agreed)

    @cached_property
    def _agree(self) -> Callable[[int], int | None]:
        return partial(self._segment.bind("agree"), self.plan(barrier_call(self.group.size)))

    def attempt(self, call: Call, x: Any, out: Any) -> bool:
        self._work.routed = 0
        self._views["parts"][:] = parts_of(call)
        schedule = self._schedule(call.collective, call.dtype, call.reduction, call.root)
        nbytes = call.block * call.dtype.itemsize
        if (agreed := self._attempt(schedule, call.signature, nbytes, x, out)) is None:
            self._refuse()
        return bool(agreed)

    def run(self, call: Call, x: Any, out: Any) -> None:
        """Any of the collectives that a subclass names, as the contract has it."""
        self.group.run_on_host(call, x, out)

    def compile(self, call: Call, *preludes: Call | None) -> tuple[Any, ...]:
        schedule = self._schedule(call.collective, call.dtype, call.reduction, call.root)
        return schedule, *(None if each is None else self.plan(each) for each in preludes)

    def accelerate(
        self, run: Callable[..., Any], cache: PlanCache, in_turn: bool, early: Early = LATE
    ) -> Callable[..., Any]:
        counts, rows = self._views["counts"], self._views["rows"]
        adapters = arrays.adapters if early is LATE else arrays.prompt_adapters
        owner = (self._words, run, in_turn, *early, *cache, adapters, counts, rows, self)
        return library.load().bind("dispatch", owner)

    def carrier(self, run: Callable[..., Any]) -> Carrier:
        numpy = map(tensors.numpy_function, (tensors.NEW_FROM_DESCR, tensors.SET_BASE))
        return library.load().bind("carry", (run, cut, *numpy, np.ndarray, BYTE, None, True, 0))

    def mpi4py_runner(self, numbers: dict[str, int], objects: dict[str, Any]) -> Callable[..., Any]:
        return mpi4py_calls.bind(numbers, objects)

    @cached_property
    def is_offer_met(self) -> Callable[[], bool]:
        return self._segment.bind("is_offer_met")

    @cached_property
    def lists(self) -> Lists:  # type: ignore[override]
        return Lists(*map(self._segment.bind, Lists._fields))

    @cached_property
    def locate(self) -> Callable[..., Any]:  # type: ignore[override]
        make, index = tensors.numpy_function(tensors.NEW_FROM_DESCR), np.dtype(np.int64)
        owner = _locating_kernels(), make, np.ndarray, index, int, tuple, None, MISS, "min"
        return library.load().bind("locate_extremes", owner)

    @cached_property
    def summation(self) -> Summation:  # type: ignore[override]
        return Summation(*(library.load().bind(name, None) for name in Summation._fields))

    def empty(self, shape: Shape, dtype: DType) -> np.ndarray:
        group, nbytes = self._segment.group, prod(shape) * dtype.itemsize
        if nbytes < 4 * group.ring.settings.chunk(LARGE_BYTES // 4) or group.size == 1:
            return np.empty(shape, dtype)
        part = whole_pages(nbytes)
        try:
            memory = mapping.share(group, part)
        except UnavailableError:
            return np.empty(shape, dtype)
        regions.register(memory)
        return np.ndarray(shape, dtype, memory.view(), group.rank * part)

    def close(self) -> None:
        self._segment.close()
        self._schedules.clear()

    def _schedule(
        self, collective: Collective, dtype: DType, reduction: str | None, root: int
    ) -> PlanTable:
        # Plans count bytes, so calls that only move data share them whatever their dtype.
        kind = (collective, dtype if reduction else BOOL, reduction, root)
        if (schedule := self._schedules.get(kind)) is None:
            if len(self._schedules) >= _MOST_SCHEDULES:
                self._schedules.clear()
            plans: list[np.ndarray | None] = [None] * SIZE_CLASSES
            schedule = self._schedules[kind] = PlanTable(
                plans, partial(self._plan_for, plans, kind)
            )
        return schedule

    def _plan_for(self, plans: list[Any], kind: tuple[Any, ...], nbytes: int) -> np.ndarray:
        collective, dtype, reduction, root = kind
        parts = (self._views["parts"] // dtype.itemsize).tolist()
        plan = self.plan(
            call_from(collective, dtype, reduction, root, parts, nbytes // dtype.itemsize, 0)
        )
        plans[size_class(nbytes)] = plan
        return plan

    def _refuse(self) -> NoReturn:
        self.group.ring.check()
        raise MpicollError("a collective was called from inside another on the same ring")


@cache
def _locating_kernels() -> dict[DType, tuple[int, int]]:
    """For each dtype that has an order, its size and the address of its kernel."""
    find = library.load().kernel
    return {each: (each.itemsize, find(kernel_names.locating(each))) for each in REDUCTIONS["min"]}


def parts_of(call: Call) -> list[int]:
    """The words of its `Part`s."""
    itemsize = call.dtype.itemsize
    return [
        length * itemsize
        for sent, got in zip(call.sends, call.receives, strict=True)
        for length in (sent.start, sent.stop - sent.start, got.start, got.stop - got.start)
    ]
