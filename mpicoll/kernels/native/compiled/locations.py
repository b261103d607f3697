"""minloc and maxloc of the usual arrays, on which Python would spend longer than the steps."""

from ..kernel_names import LOCATE_LANES
from ..records import WORD
from ..schedules import Invocation
from .language import address_of, compiled, entry, on_stack, view_as, words_on_stack
from .machine import load, store
from .objects import (
    are_equal,
    dtype_of,
    field,
    get,
    item_count,
    ndim_of,
    new_from_descr,
    new_pair,
    pending_error,
    release,
    shape_of,
    vectorcall,
)
from .python_api import (
    can_take_result,
    clear_error,
    data_of,
    give,
    is_contiguous,
    to_integer,
    type_of,
)
from .strides import overlap
from .vectors import apply
from .waiting import KEEP_GIL_BYTES, as_frame, hold_gil, new_frame, release_gil

_KINDS, _NEW_ARRAY, _NDARRAY, _INDEX, _INT, _TUPLE, _NONE, _MISS, _MIN = range(9)
"""The items of the tuple that the entry is bound to."""
_ITEMSIZE, _KERNEL = range(2)
"""Those of each of the kinds."""
_new_call, _as_call = on_stack(Invocation), view_as(Invocation)
_new_lanes = words_on_stack(LOCATE_LANES)


@compiled
def _is_like(self: int, array: int, x: int, dtype: int) -> bool:
    """Whether it is a contiguous array of `dtype`, in the shape of `x`."""
    if type_of(array) != field(self, _NDARRAY) or ndim_of(array) != ndim_of(x):
        return False
    for axis in range(ndim_of(x)):
        if load(shape_of(array), axis) != load(shape_of(x), axis):
            return False
    return is_contiguous(array) and are_equal(dtype_of(array), dtype)


@compiled
def _can_take(self: int, out: int, x: int, index: int, count: int, nbytes: int) -> bool:
    """`index` is 0 unless it is an array."""
    if type_of(out) != field(self, _TUPLE) or item_count(out) != 2:
        return False
    for i in range(2):
        place, size = field(out, i), count * WORD if i else nbytes
        dtype = field(self, _INDEX) if i else dtype_of(x)
        if not (_is_like(self, place, x, dtype) and can_take_result(place)):
            return False
        if overlap(data_of(place), size, data_of(x), nbytes):
            return False
        if index and overlap(data_of(place), size, data_of(index), count * WORD):
            return False
    return not overlap(data_of(field(out, 0)), nbytes, data_of(field(out, 1)), count * WORD)


@compiled
def _mark(kind: int, x: int, best: int, indices: int, index: int, out: int, count: int) -> None:
    """`indices` is 0 if all elements have `index`."""
    frame, repeated = as_frame(new_frame()), _new_lanes()
    for lane in range(LOCATE_LANES):
        store(repeated, lane, index)
    kernel, stride = to_integer(field(kind, _KERNEL)), WORD if indices else 0
    if count * WORD >= KEEP_GIL_BYTES:
        release_gil(frame)
    apply(kernel, x, best, out, indices if indices else repeated, count, stride)
    hold_gil(frame)


@compiled
def _step(arguments: int, number: int, x: int, out: int, op: int) -> int:
    call = _as_call(_new_call())
    call.collective, call.x, call.out, call.op = field(load(arguments, 1), number), x, out, op
    return vectorcall(load(arguments, 0), address_of(call), 4, 0)


@entry
def locate_extremes(self: int, arguments: int, count: int) -> int:
    """(run, steps, reduction, x, index, out) -> the two results, or MISS with nothing done."""
    x, index, out = load(arguments, 3), load(arguments, 4), load(arguments, 5)
    miss, none = field(self, _MISS), field(self, _NONE)
    is_plain = type_of(x) == field(self, _NDARRAY) and is_contiguous(x)
    kind = get(field(self, _KINDS), dtype_of(x)) if is_plain else 0
    indices = 0 if type_of(index) == field(self, _INT) else index
    if kind == 0 or (indices and not _is_like(self, indices, x, field(self, _INDEX))):
        return give(miss)
    length = 1
    for axis in range(ndim_of(x)):
        length *= load(shape_of(x), axis)
    if out == none:
        make, dtype = to_integer(field(self, _NEW_ARRAY)), give(field(self, _INDEX))
        where = new_from_descr(make, field(self, _NDARRAY), dtype, ndim_of(x), shape_of(x), 0, 0)
    elif _can_take(self, out, x, indices, length, length * to_integer(field(kind, _ITEMSIZE))):
        where = give(field(out, 1))
    else:
        return give(miss)
    number = 0 if indices else to_integer(index)
    if pending_error() != 0:  # Python will meet it again, and tell the other ranks.
        clear_error()
        release(where)
        return give(miss)
    best = _step(arguments, 0, x, none if out == none else field(out, 0), load(arguments, 2))
    done = 0
    if best != 0:
        places = data_of(indices) if indices else 0
        _mark(kind, data_of(x), data_of(best), places, number, data_of(where), length)
        done = _step(arguments, 1, where, where, field(self, _MIN))
    pair = new_pair(give(best), give(where)) if done else 0
    release(done)
    release(best)
    release(where)
    return pair
