"""The fast path's entry: finding the lesson, if any, for a call's arguments."""

from ....transport.state import COMPILED, GATE
from ....transport.state import DISAGREED as MET_IN_VAIN
from ..records import Host
from .language import compiled, entry
from .lessons import as_lesson, repeat
from .machine import load, mix, store
from .python_api import array_key, as_host, data_of, from_integer, give, look_up, row_key
from .uneven import as_row_lesson, repeat_rows

_NAME, _X, _OUT, _OP, _ROOT, _AXIS = range(6)


@compiled
def _combine(options: int, x: int, out: int) -> int:
    return 0 if x == 0 or out == 0 else mix(mix(options, x), out) | 2


@compiled
def _call_key(host: Host, arguments: int) -> int:
    options = mix(mix(load(arguments, _NAME), 0), load(arguments, _OP))
    options = mix(mix(options, load(arguments, _ROOT)), load(arguments, _AXIS))
    x, out = load(arguments, _X), load(arguments, _OUT)
    return _combine(options, array_key(host, x), array_key(host, out))


@compiled
def _rows_key(host: Host, arguments: int) -> int:
    options = mix(mix(load(arguments, _NAME), 1), load(arguments, _ROOT))
    x, out = load(arguments, _X), load(arguments, _OUT)
    return _combine(options, row_key(host, x), row_key(host, out))


@entry
def call_key(self: int, arguments: int, count: int) -> int:
    """The arguments of `replay` -> the key of their `Lesson`, or 0 if they can have none."""
    return from_integer(_call_key(as_host(data_of(self)), arguments))


@entry
def rows_key(self: int, arguments: int, count: int) -> int:
    """The same for a `RowLesson`."""
    return from_integer(_rows_key(as_host(data_of(self)), arguments))


@compiled
def _replay(host: Host, arguments: int) -> int:
    if host.busy or host.closed or load(host.state, MET_IN_VAIN):
        return give(host.miss)
    x, out = load(arguments, _X), load(arguments, _OUT)
    found = look_up(host.lessons, _call_key(host, arguments))
    if found != 0:
        return repeat(host, as_lesson(found), x, out)
    found = look_up(host.lessons, _rows_key(host, arguments))
    if found == 0:
        return give(host.miss)
    counts, tally = load(arguments, _OP), load(arguments, _AXIS)
    return repeat_rows(host, as_row_lesson(found), x, out, counts, tally)


@entry
def replay_in_turn(self: int, arguments: int, count: int) -> int:
    return _replay(as_host(data_of(self)), arguments)


@entry
def replay(self: int, arguments: int, count: int) -> int:
    host = as_host(data_of(self))
    if host.closed or load(host.state, GATE) or load(host.state, COMPILED):
        return give(host.miss)
    store(host.state, COMPILED, 1)
    answer = _replay(host, arguments)
    store(host.state, COMPILED, 0)
    return answer
