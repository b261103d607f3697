"""`kernels.strings.carry`, in which making views would take Python longer than the call."""

from ..schedules import PYTHON_ARGUMENTS, Invocation
from .language import address_of, compiled, entry, on_stack, view_as
from .machine import load
from .message_engine import bytes_start, new_bytes
from .objects import (
    call_pointer,
    count_at,
    field,
    fields_of,
    item,
    item_count,
    new_from_descr,
    new_list,
    set_item,
    vectorcall,
)
from .python_api import data_of, decref, give, length_of, to_integer

_RUN, _CUT, _NEW_ARRAY, _SET_BASE, _NDARRAY, _BYTE, _NONE, _TRUE, _ZERO = range(9)
"""The items of the tuple that the entry is bound to."""
_MOST_COPIED = 16 << 10
_new_call, _as_call = on_stack(Invocation), view_as(Invocation)


@compiled
def _viewed(self: int, data: int) -> int:
    start, length, make = bytes_start(data), count_at(data), to_integer(field(self, _NEW_ARRAY))
    if start == 0:
        return 0
    x = new_from_descr(make, field(self, _NDARRAY), give(field(self, _BYTE)), 1, length, 0, start)
    if x != 0:
        call_pointer(to_integer(field(self, _SET_BASE)), x, give(data))
    return x


@compiled
def _copy_parts(joined: int, lengths: int) -> int:
    parts, start = new_list(item_count(lengths)), data_of(joined)
    for peer in range(item_count(lengths) if parts else 0):
        length = to_integer(item(lengths, peer))
        part = new_bytes(start, length)
        if part == 0:
            decref(parts)
            return 0
        set_item(parts, peer, part)
        start += length
    return parts


@entry
def carry(self: int, arguments: int, count: int) -> int:
    call, none = _as_call(_new_call()), field(self, _NONE)
    call.collective, call.x = load(arguments, 0), _viewed(self, load(arguments, 1))
    if call.x == 0:
        return 0
    call.root, call.counts = load(arguments, 2), load(arguments, 3)
    call.axis = call.concat_axis = field(self, _ZERO)
    call.out = call.op = call.like = call.expected = none
    call.return_counts = field(self, _TRUE)
    pair = vectorcall(field(self, _RUN), address_of(call), PYTHON_ARGUMENTS, 0)
    decref(call.x)
    if pair == 0:
        return 0
    if field(pair, 0) == none:
        parts = give(none)
    elif length_of(field(pair, 0)) <= _MOST_COPIED:
        parts = _copy_parts(field(pair, 0), field(pair, 1))
    else:
        parts = vectorcall(field(self, _CUT), fields_of(pair), 2, 0)
    decref(pair)
    return parts
