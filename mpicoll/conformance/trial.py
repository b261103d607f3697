"""One call of a case on one rank: its arrays, the call, and what it did to memory."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from ..collectives import ALLTOALLV, BROADCAST, Shape
from ..communicator import Communicator
from ..dtypes import DType
from . import compare
from .cases import MANY, Setting
from .compare import Fault
from .layouts import LAYOUTS, Area


class HostArrays:
    """How the suite's arrays reach a backend and come back. This base leaves them on the host."""

    layouts: tuple[str, ...] = LAYOUTS

    def upload(self, storage: np.ndarray) -> Any:
        """The caller's array that holds the flat `storage`."""
        return storage

    def download(self, array: Any) -> np.ndarray:
        """A copy of `array`, as it is for the caller at this moment."""
        return np.array(array)

    def like(self) -> dict[str, Any]:
        """The keywords that make a call without an input return such an array."""
        return {}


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

    def __init__(self, setting: Setting, comm: Communicator, round: int, arrays: HostArrays):
        self._setting, self._comm, self._round, self._arrays = setting, comm, round, arrays
        self.values = setting.values(comm.rank, round)
        self._x, self._out = (None, None) if setting.case.call == "barrier" else self._places()
        if self._x is not None and self.values is not None:
            self._x.view(self._x.area.storage)[...] = self.values
        self._before = {p.area: p.area.storage.copy() for p in (self._x, self._out) if p}

    def start(self) -> None:
        """Upload the arrays and at once make the call, as a program would."""
        self._live = {area: self._arrays.upload(area.storage) for area in self._before}
        x, out = (p and p.view(self._live[p.area]) for p in (self._x, self._out))
        if self._x is self._out:
            x = out
        elif x is not None and self._layout(0) == "read-only":
            x.flags.writeable = False
        self._given = out
        self._wait = start_call(self._setting, self._comm, x, out, self._arrays.like())

    def finish(self) -> tuple[np.ndarray | None, list[Fault]]:
        """The result, and whatever the call did that it must not."""
        returned = self._wait()
        after = {area: self._arrays.download(live) for area, live in self._live.items()}
        faults = [fault for area in after for fault in self._damage(area, after[area])]
        pieces = returned if isinstance(returned, list) else [returned]
        if self._out is not None:
            if returned is not self._given and self._setting.case.call != MANY:
                faults.append(Fault("the call did not return its out"))
            return self._out.view(after[self._out.area]), faults
        if returned is None:
            return None, faults
        results = [self._arrays.download(piece) for piece in pieces]
        return results[0] if len(results) == 1 else np.concatenate(results), faults

    def _damage(self, area: Area, after: np.ndarray) -> Iterator[Fault]:
        before, x, out = self._before[area], self._x, self._out
        changed = compare.unequal(after, before)
        if out is not None and out.area is area:
            out.view(changed)[...] = False
        if x is not None and x.area is area:
            views = (x.view(each) for each in (changed, after, before))
            if fault := compare.first_of(*views, "of the input changed"):
                yield fault
            x.view(changed)[...] = False
        if changed.any():
            name, place = ("out", out) if out is not None and out.area is area else ("x", x)
            assert place is not None
            distance = int(changed.argmax()) - int(place.mask().argmax())
            yield Fault(
                f"{np.count_nonzero(changed)} guard elements around {name} were overwritten, "
                f"the first {distance} elements from its start"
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
        layout, known = self._setting.case.layout, self._arrays.layouts
        if layout != "mixed":
            return layout
        return known[(2 * self._comm.rank + 3 * role + self._round) % len(known)]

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
    setting: Setting, comm: Communicator, x: Any, out: Any, like: dict[str, Any]
) -> Callable[[], Any]:
    """Make the case's call on these arrays. Returns what waits for its result."""
    case, collective = setting.case, setting.collective
    later = {"async_op": True} if case.mode == "async" else {}
    options: dict[str, Any] = {"out": out, **later}
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    works = []
    if collective.reduces:
        options["op"] = case.op
    if collective.rooted:
        options["root"] = setting.root
    if collective.takes_axis:
        options["axis"] = case.axis
    if case.call == "barrier":
        works.append(comm.barrier(**later))
    elif case.call == "send":
        works.append(comm.send(x, after, **later))
        works.append(comm.recv(before, **options, **like))
    elif case.call == "sendrecv":
        works.append(comm.sendrecv(x, after, before, **options))
    elif case.call == MANY:
        works.append(comm.allreduce_many(_pieces(x), **options | {"out": _pieces(out)}))
    else:
        counts = [setting.counts(comm.rank)] if collective.uneven and collective.splits else []
        works.append(getattr(comm, case.call)(x, *counts, **options, **(like if x is None else {})))
    return lambda: [work.wait() if later else work for work in works][-1]


def _pieces(array: Any) -> list[Any] | None:
    if array is None:
        return None
    if not array.shape:
        return [array]
    rows = array.shape[0]
    cuts = [0, rows // 16, rows // 16, rows // 4, rows]
    return [array[start:stop] for start, stop in pairwise(cuts)]


def perform(
    setting: Setting, comm: Communicator, arrays: HostArrays
) -> Iterator[tuple[int, Trial, np.ndarray | None, list[Fault]]]:
    """Make all the case's calls, yielding each round's number, trial, result and faults."""
    rounds = range(setting.case.rounds)
    batches = [rounds] if setting.case.mode == "async" else [[round] for round in rounds]
    for batch in batches:
        trials = [(round, Trial(setting, comm, round, arrays)) for round in batch]
        for _, trial in trials:
            trial.start()
        finished = [(round, trial, *trial.finish()) for round, trial in reversed(trials)]
        yield from reversed(finished)
