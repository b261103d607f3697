"""One call of a case on one rank: its arrays, the call, and what it did to memory."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..arrays import as_bytes
from ..arrays.memory import HOST, Memory
from ..collectives import ALLTOALLV, BROADCAST, Shape
from ..communicator import Communicator
from ..dtypes import DType
from . import compare
from .cases import COMPOSITE_DTYPES, LOCATIONS, MANY, Setting
from .compare import Fault
from .layouts import LAYOUTS, Area


class Observation(NamedTuple):
    """What one call gave this rank, and whatever it did that it must not."""

    result: np.ndarray | None
    faults: list[Fault]


class _Place:
    """Where `x` or `out` lies: an area's array, or some of its rows."""

    def __init__(self, area: Area, shape: Shape, rows: tuple[slice, ...] | None = None) -> None:
        self.area, self._shape, self._rows = area, shape, rows

    def view(self, storage: Any) -> Any:
        whole = self.area.view(storage)
        if self._rows is None:
            return whole
        return whole[self._rows] if self._shape else whole[self._rows].reshape(())

    def mask(self) -> np.ndarray:
        """Marks its elements in the area's storage."""
        mask = np.zeros(len(self.area.storage), bool)
        self.view(mask)[...] = True
        return mask


class Trial:
    """Making it may be collective. Then `start` makes the call and `finish` inspects it."""

    def __init__(self, setting: Setting, comm: Communicator, round: int, memory: Memory) -> None:
        self._setting, self._comm, self._round, self._memory = setting, comm, round, memory
        self._x, self._out = (None, None) if setting.case.call == "barrier" else self._places()
        if self._x is not None and (values := setting.values(comm.rank, round)) is not None:
            self._x.view(self._x.area.storage)[...] = values
        self._before = {p.area: p.area.storage.copy() for p in (self._x, self._out) if p}

    def start(self) -> None:
        """Queue the arrays' way to the device and at once make the call, as a program would."""
        memory, on_host = self._memory, self._memory is HOST
        put = np.asarray if on_host else memory.from_host
        self._buffers = {area: put(as_bytes(area.storage)) for area in self._before}
        self._given = self._argument(self._out)
        x = self._given if self._x is self._out else self._argument(self._x, self._layout(0))
        like = None if on_host or self._given is not None else memory.from_host(np.zeros(1, "u1"))
        with np.errstate(all="raise"):  # The caller's setting must not matter.
            self._wait = start_call(self._setting, self._comm, x, self._given, like)

    def finish(self) -> Observation:
        """Wait as the caller would, and no longer: what is written later is missed."""
        returned = self._wait()
        faults = []
        if self._setting.case.call in LOCATIONS:
            returned, indices = returned
            expected = self._setting.serial_indices(self._round)
            fault = compare.difference(indices, expected, how="of the indices are wrong")
            faults += [fault] if fault else []
        many = self._setting.case.call == MANY
        pieces = returned if many else [returned]
        result = None
        if self._out is None and returned is not None:
            fetched = [self._fetch(piece) for piece in pieces]
            result = np.concatenate(fetched) if len(fetched) > 1 else fetched[0]
        after = {
            area: self._fetch(buffer).view(area.storage.dtype)
            for area, buffer in reversed(self._buffers.items())
        }
        faults += [fault for area in after for fault in self._damage(area, after[area])]
        if self._memory is not HOST and any(isinstance(piece, np.ndarray) for piece in pieces):
            faults.append(Fault("the result is a NumPy array, and not on the device"))
        if self._out is not None:
            result = self._out.view(after[self._out.area])
            if any(map(operator.is_not, pieces, self._given if many else [self._given])):
                faults.append(Fault("the call did not return its out"))
        return Observation(result, faults)

    def _argument(self, place: _Place | None, layout: str = "") -> Any:
        if place is None:
            return None
        storage = place.area.storage

        def passed(view: np.ndarray) -> Any:
            if self._memory is HOST:
                view.flags.writeable = layout != "read-only"
                return view
            buffer, offset = self._buffers[place.area], view.ctypes.data - storage.ctypes.data
            return self._memory.view(buffer, view.shape, view.dtype, offset, view.strides)

        whole = place.view(storage)
        return (
            [*map(passed, pieces_of(whole))] if self._setting.case.call == MANY else passed(whole)
        )

    def _fetch(self, array: Any) -> np.ndarray:
        return np.array(self._memory.to_host(array))

    def _damage(self, area: Area, after: np.ndarray) -> Iterator[Fault]:
        before, x, out = self._before[area], self._x, self._out
        changed = compare.unequal(after, before)
        if out is not None and out.area is area:
            out.view(changed)[...] = False
        if x is not None and x.area is area:
            found, expected = x.view(after), x.view(before)
            if fault := compare.first_of(x.view(changed), found, expected, "of the input changed"):
                yield fault
            x.view(changed)[...] = False
        if changed.any():
            name, place = ("out", out) if out is not None and out.area is area else ("x", x)
            assert place is not None
            distance = int(changed.argmax()) - int(place.mask().argmax())
            yield Fault(
                f"guard bytes around {name} were overwritten, first {distance} elements from "
                f"its start, {np.count_nonzero(changed) * after.itemsize} bytes at most"
            )

    def _places(self) -> tuple[_Place | None, _Place | None]:
        setting, rank = self._setting, self._comm.rank
        how, collective = setting.case.out, setting.collective
        given, wanted = setting.input_shape(rank), setting.result_shape(rank)
        allocators = self._allocators()

        def area(shape: Shape, role: int) -> Area:
            return Area(shape, setting.dtype, self._layout(role), allocators[role])

        if how == "in-place" and collective is BROADCAST:
            given = wanted
        if how in ("new", "given") or given is None or wanted is None:
            x = None if given is None else _Place(area(given, 0), given)
            return x, None if wanted is None or how == "new" else _Place(area(wanted, 1), wanted)
        if how == "in-place" and given == wanted:
            return (place := _Place(area(given, 0), given)), place
        axis = setting.case.axis % max(1, len(setting.case.shape))
        shapes = given, wanted
        lengths = [shape[axis] if shape else 1 for shape in shapes]
        if how == "overlapping":
            starts = [(rank + self._round + role) % 2 for role in (0, 1)]
        elif collective is ALLTOALLV:
            starts = [0, 0]
        elif collective.joins:
            starts = [sum(setting.rows(source, rank) for source in range(rank)), 0]
        else:
            starts = [0, sum(setting.rows(rank, dest) for dest in range(rank))]
        spans = [slice(start, start + n) for start, n in zip(starts, lengths, strict=True)]
        whole = area(setting.with_rows(max(span.stop for span in spans)), 0)
        x, out = (_Place(whole, shapes[i], (*[slice(None)] * axis, spans[i])) for i in (0, 1))
        return x, out

    def _layout(self, role: int) -> str:
        layout = self._setting.case.layout
        if layout != "mixed":
            return layout
        return LAYOUTS[(2 * self._comm.rank + 3 * role + self._round) % len(LAYOUTS)]

    def _allocators(self) -> list[Callable[[int, DType], np.ndarray]]:
        """For `x` and for `out`."""
        setting, memory = self._setting, self._setting.case.memory
        if memory == "private":
            return [np.empty, np.empty]
        # All ranks must ask for the same length.
        ranks = range(setting.size)
        shapes = [*map(setting.input_shape, ranks), *map(setting.result_shape, ranks)]
        most = max(prod(shape) for shape in shapes if shape is not None)
        length = Area.longest(most + prod(setting.with_rows(1)))
        shared = [self._comm.empty(length, setting.dtype) for _ in range(2)]
        even = self._comm.rank % 2 == 0
        used = {"shared-x": (1, 0), "shared-out": (0, 1), "shared-on-even-ranks": (even, even)}
        return [
            partial(_part_of, array) if use else np.empty
            for array, use in zip(shared, used.get(memory, (1, 1)), strict=True)
        ]


def _part_of(array: np.ndarray, length: int, dtype: DType) -> np.ndarray:
    return array[:length].view(dtype)


def start_call(
    setting: Setting, comm: Communicator, x: Any, out: Any, like: Any
) -> Callable[[], Any]:
    """Make the case's call with these arguments. Returns what waits for its result."""
    case, collective = setting.case, setting.collective
    later = case.mode == "async"
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    if case.call == "barrier":
        works = [comm.barrier(async_op=later)]
    elif case.call == "send":
        works = [comm.send(x, after, async_op=later)]
        works.append(comm.recv(before, out=out, like=like, async_op=later))
    elif case.call == "sendrecv":
        works = [comm.sendrecv(x, after, before, out=out, async_op=later)]
    elif case.call in COMPOSITE_DTYPES:
        if case.call in LOCATIONS and out is not None:
            out = out, np.empty(out.shape, np.int64)
        factors = [x] * (1 + (case.call == "exact_dot"))
        works = [getattr(comm, case.call)(*factors, out=out, async_op=later)]
    else:
        transposes = collective.splits and collective.joins
        optional = {
            "split_axis": (case.axis, transposes),
            "concat_axis": (
                case.axis if case.concat_axis is None else case.concat_axis,
                transposes,
            ),
            "op": (case.op, collective.reduces),
            "root": (setting.root, collective.rooted),
            "axis": (case.axis, collective.takes_axis),
            "like": (like, x is None),
        }
        options = {name: value for name, (value, taken) in optional.items() if taken}
        counts = [setting.counts(comm.rank)] if collective.uneven and collective.splits else []
        works = [getattr(comm, case.call)(x, *counts, out=out, async_op=later, **options)]
    return lambda: [work.wait() if later else work for work in works][-1]


def pieces_of(array: np.ndarray) -> list[np.ndarray]:
    """`array` as the list that allreduce_many takes: runs of rows, an empty one among them."""
    if not array.shape:
        return [array]
    rows = len(array)
    return np.split(array, [rows // 16, rows // 16, rows // 4])


def perform(setting: Setting, comm: Communicator, memory: Memory = HOST) -> list[Observation]:
    """Make each of the case's calls."""
    trials = [Trial(setting, comm, round, memory) for round in range(setting.case.rounds)]
    observations: list[Observation] = []
    for in_flight in [trials] if setting.case.mode == "async" else [[each] for each in trials]:
        for trial in in_flight:
            trial.start()
        observations += [trial.finish() for trial in reversed(in_flight)][::-1]
    return observations
