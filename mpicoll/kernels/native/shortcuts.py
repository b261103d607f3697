"""Teaching compiled code the calls that it may repeat by itself."""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from ...backend import Call
from ...collectives import Shape
from ..channel import Lists, Shortcuts, in_place_offset
from .plans import Plans
from .records import NOBODY, TABLE_SLOTS, Lesson, RowLesson
from .segment import Segment
from .table import Table


class CompiledShortcuts(Shortcuts):
    def __init__(self, segment: Segment, plans: Plans) -> None:
        self._plans = plans
        self._host = segment.host
        self._rank = segment.group.ring.rank
        self._lessons = Table()
        self._keys: dict[int, list[int]] = {}
        segment.host.lessons = self._lessons.address
        self.replay, self.replay_in_turn = map(segment.bind, ("replay", "replay_in_turn"))
        self.lists = Lists(*map(segment.bind, Lists._fields))
        self._call_key, self._rows_key = map(segment.bind, ("call_key", "rows_key"))

    def learn(
        self, arguments: tuple[Any, ...], call: Call, shape: Shape | None, outer: int = 1
    ) -> None:
        collective, x, key = call.collective, arguments[1], self._call_key(*arguments)
        if not key or not (held := _identities(arguments, call, shape)):
            return
        plan = self._plans.get(call)
        lesson = Lesson(plan=plan.ctypes.data)
        is_source = x is not None and (self._rank == call.root or not collective.from_root)
        lesson.x_bytes = x.nbytes if is_source else NOBODY
        make = None
        if shape is not None:
            make = partial(np.empty, shape, call.dtype)
            lesson.make, lesson.out_bytes = id(make), prod(shape) * call.dtype.itemsize
        make_spare, whole = None, lesson.x_bytes if collective.splits else lesson.out_bytes
        if outer > 1 and whole > 0:
            make_spare = partial(np.empty, whole, np.uint8)
            lesson.make_spare, lesson.splits, lesson.outer = (
                id(make_spare),
                collective.splits,
                outer,
            )
        elif (offset := in_place_offset(call, self._rank)) is not None:
            lesson.can_overlap, lesson.in_place_offset = 1, offset
        if len(self._keys) >= TABLE_SLOTS:
            self.forget()
        self._lessons.put(key, lesson, (call, plan, make, make_spare, held))
        if key not in (keys := self._keys.setdefault(id(call), [])):
            keys.append(key)

    def learn_rows(
        self, arguments: tuple[Any, ...], call: Call, row: Shape, signature: int
    ) -> bool:
        collective, x = call.collective, arguments[1]
        if (templates := self._plans.for_any_rows(collective)) is None:
            return False
        receiver = call.root if collective.to_root else NOBODY
        result = (0, *row) if receiver in (NOBODY, self._rank) else None
        if (key := self._rows_key(*arguments)) and (held := _identities(arguments, call, result)):
            shape = [0, *row]
            make = partial(np.empty, shape, call.dtype)
            lesson = RowLesson(signature, templates.ctypes.data, call.root, receiver)
            lesson.splits = collective.splits and x is not None
            lesson.row_bytes = prod(row) * call.dtype.itemsize
            lesson.make, lesson.shape = 0 if result is None else id(make), id(shape)
            self._lessons.put(key, lesson, (make, held))
        return True

    def unlearn(self, call: Call) -> None:
        for key in self._keys.pop(id(call), ()):
            self._lessons.put(key, None)

    def forget(self) -> None:
        self._lessons.clear()
        self._keys.clear()
        self._plans.forget()


def _identities(arguments: tuple[Any, ...], call: Call, shape: Shape | None) -> list[Any]:
    """The objects that a key stands for by their addresses, or none if a dtype is not native."""
    name, x, out, *options = arguments
    kinds = [each.dtype for each in (x, out) if each is not None]
    is_native = all(kind == call.dtype for kind in kinds[: 1 if shape is None else 2])
    return [name, *kinds, *options] if is_native else []
