"""The native path's entry: from a collective's arguments, through the plan cache, to its result.

Whatever it has no plan for, or finds fault with, it passes on to Python with nothing written.
"""

from ....transport.state import ABANDONED, COMPILED, GATE, SHUT
from ....transport.state import DISAGREED as MET_IN_VAIN
from ...prepared import ANNOUNCED_WORDS, slot_of
from ...routing import NO_AXIS, NO_OPTION
from ..records import WORD, Host
from ..schedules import (
    ADAPTERS,
    ARGUMENTS,
    COMPLETE,
    FAILED,
    FALLBACK,
    FINISHED,
    IN_TURN,
    KEYS,
    PREPARED,
    RESUME,
    WORKSPACE,
    Invocation,
    Workspace,
)
from .collectives import as_workspace, run_plan
from .invocation import (
    DTYPE,
    PRESENT,
    SCHEDULES,
    SHAPE_PLAN,
    UNFIT,
    attempt_call,
    copy_shape,
    delivered,
    enter,
    routing_of,
)
from .language import address_of, compiled, entry, external, on_stack, view_as
from .machine import load, store
from .objects import (
    FORM,
    WILL_WRITE,
    WRAP,
    are_equal,
    can_leave_to_python,
    dtype_of,
    error_matches,
    field,
    get,
    hash_of,
    index_of,
    item,
    item_of,
    ndim_of,
    new_list,
    pending_error,
    release,
    set_item,
    shape_of,
    size_of,
    vectorcall,
    viewed,
)
from .python_api import (
    as_host,
    call_with,
    data_of,
    decref,
    from_integer,
    give,
    to_integer,
    type_of,
)
from .routing import as_routing, call_key, mix, options_key, shared, words_at
from .steps import AGREED, DISAGREED, RAISED, as_plan
from .waiting import abandon, call_with_error, tell_peers_why

_new_invocation, _as_invocation = on_stack(Invocation), view_as(Invocation)
_slot_of = shared(slot_of)
_as_tuple = external("PyList_AsTuple", 1)


@compiled
def _option(host: Host, current: Invocation, value: int) -> int:
    """An integer's value now, whatever its type."""
    if value == host.none or current.is_bad:
        return NO_OPTION
    number = index_of(value, 0)
    current.is_bad = number == -1 and pending_error() != 0
    return number


@compiled
def _read_counts(work: Workspace, host: Host, counts: int) -> bool:
    if size_of(counts) != work.size:
        return False
    for peer in range(work.size):
        count = item_of(counts, peer)
        store(work.counts, peer, -1 if count == 0 else index_of(count, 0))
        decref(count)
        if load(work.counts, peer) < 0:
            return False
    return True


@compiled
def _read_any_counts(work: Workspace, host: Host, current: Invocation) -> bool:
    if type_of(current.counts) == host.list or type_of(current.counts) == host.tuple:
        return _read_counts(work, host, current.counts)
    array = viewed(host, field(current.owner, ADAPTERS), current.counts)
    is_read = array != 0 and _read_counts(work, host, array)
    release(array)
    return is_read


@compiled
def _is_plain(host: Host, value: int) -> bool:
    return value == host.none or type_of(value) == host.ndarray


@compiled
def _adapter_field(host: Host, current: Invocation, value: int, index: int) -> int:
    """None for a NumPy array or None. Any other `value` has been viewed, and so has an adapter."""
    if _is_plain(host, value):
        return host.none
    return field(get(field(current.owner, ADAPTERS), type_of(value)), index)


@compiled
def _view_arrays(host: Host, current: Invocation) -> bool:
    """The caller keeps its own arrays alive, so only views of other kinds need a reference."""
    adapters, x, out, like = field(current.owner, ADAPTERS), current.x, current.out, current.like
    current.source = x if _is_plain(host, x) else viewed(host, adapters, x)
    if current.source == 0:
        return False
    if _is_plain(host, out):
        current.target = out
    else:
        current.target = give(current.source) if out == x else viewed(host, adapters, out)
        if current.target == 0 or _adapter_field(host, current, out, WILL_WRITE) == host.none:
            return False
    if _is_plain(host, like):
        return True
    model = viewed(host, adapters, like)
    release(model)
    return model != 0


@compiled
def _use(host: Host, current: Invocation, key: int) -> bool:
    """Take the prepared call under `key`, if there is one that compiled code can run."""
    slot = _slot_of(words_at(data_of(field(current.owner, KEYS))), key)
    found = item(field(current.owner, PREPARED), slot)
    if found == host.none or field(found, SCHEDULES) == host.none:
        return False
    give(found)
    release(current.prepared)
    current.prepared = found
    return True


@compiled
def _find(work: Workspace, host: Host, current: Invocation) -> bool:
    """Look the call up, and put the shape of its input at `work.shape` if this rank knows it."""
    op = hash_of(current.op) if type_of(current.op) == work.text else current.op
    root, axis = _option(host, current, current.root), _option(host, current, current.axis)
    options = options_key(
        current.collective, op, root, axis, _option(host, current, current.concat_axis)
    )
    has_x, has_counts = current.x != host.none, current.counts != host.none
    if current.is_bad or not _view_arrays(host, current):
        return False
    if has_counts and not _read_any_counts(work, host, current):
        return False
    example = current.source if has_x else current.target
    if example == host.none:
        current.blind_key = call_key(options, 0, 0, 0, 0, has_counts)
        return _use(host, current, current.blind_key)
    form = _adapter_field(host, current, current.x, FORM)
    form, ndim = 0 if form == host.none else to_integer(form), ndim_of(example)
    if dtype_of(example) != work.dtype:
        work.dtype, work.dtype_hash = dtype_of(example), hash_of(dtype_of(example))
    key = call_key(options, work.dtype_hash, ndim, form, has_x, has_counts)
    if not (_use(host, current, key) and are_equal(work.dtype, field(current.prepared, DTYPE))):
        work.dtype = 0
        return False
    copy_shape(work.shape, shape_of(example), ndim)
    routing = as_routing(routing_of(current.prepared))
    if not has_x and routing.split != NO_AXIS and not routing.uneven:
        store(work.shape, routing.split, load(work.shape, routing.split) * routing.size)
    return routing.largest == 0 or -routing.largest <= load(data_of(example), 0) <= routing.largest


@compiled
def _drop_arrays(current: Invocation) -> None:
    release(0 if current.sent == current.source else current.sent)
    release(0 if current.received == current.target else current.received)
    current.sent = current.received = 0


@compiled
def _as_announced(work: Workspace, host: Host, current: Invocation, is_guess: bool) -> int:
    """Attempt the call with the dtype and shape that the root last announced."""
    if not _use(host, current, mix(current.blind_key, load(work.announced, 0))):
        return UNFIT
    copy_shape(work.shape, work.announced + WORD, as_routing(routing_of(current.prepared)).ndim)
    return attempt_call(work, host, current, is_guess)


@compiled
def _from_root(work: Workspace, host: Host, current: Invocation) -> int:
    """A rank that has no array guesses. If the ranks disagree, the root tells, and they retry."""
    plan = as_plan(data_of(field(field(current.prepared, SCHEDULES), SHAPE_PLAN)))
    first = give(current.prepared)  # It holds `plan`.
    if current.blind_key == 0:
        outcome = attempt_call(work, host, current, False)
    else:
        outcome = _as_announced(work, host, current, True)
        if outcome == UNFIT and not (current.has_met or pending_error()):
            enter(work, host, current)
            # With a signature that no other rank has.
            plan.signature += work.rank + 1 << 8
            outcome = run_plan(host, plan, work.announced, work.announced)
            plan.signature -= work.rank + 1 << 8
    if outcome == DISAGREED:
        _drop_arrays(current)
        routing = as_routing(routing_of(current.prepared))
        store(work.announced, 0, routing.signature)
        copy_shape(work.announced + WORD, work.shape, min(routing.ndim, ANNOUNCED_WORDS - 1))
        outcome = run_plan(host, plan, work.announced, work.announced)
        if outcome == AGREED and current.blind_key == 0:
            outcome = attempt_call(work, host, current, False)
        elif outcome == AGREED:
            outcome = _as_announced(work, host, current, False)
    decref(first)
    return outcome


@compiled
def _in_callers_type(host: Host, current: Invocation, result: int) -> int:
    """Takes over `result`."""
    if current.out == host.none:
        model = current.x if current.like == host.none else current.like
        wrap = _adapter_field(host, current, model, WRAP)
        wrap = field(current.prepared, PRESENT) if wrap == host.none else wrap
        answer = give(result) if wrap == host.none else call_with(wrap, result)
    elif current.out == result:
        return result
    else:
        done = call_with(_adapter_field(host, current, current.out, WILL_WRITE), current.out)
        answer = give(current.out) if done else 0
        decref(done)
    decref(result)
    return answer


@compiled
def _answer(work: Workspace, host: Host, current: Invocation) -> int:
    if as_routing(routing_of(current.prepared)).has_result:
        result = delivered(work, host, current)
        result = _in_callers_type(host, current, result) if result else 0
    else:
        result = give(host.none)
    if current.return_counts != work.true or result == 0:
        return result
    pair, rows = new_list(2), new_list(work.size)
    if pair == 0 or rows == 0:
        return 0
    for peer in range(work.size):
        set_item(rows, peer, from_integer(load(work.rows, peer)))
    set_item(pair, 0, result)
    set_item(pair, 1, rows)
    result = _as_tuple(pair)
    decref(pair)
    return result


@compiled
def _run(work: Workspace, host: Host, current: Invocation) -> int:
    """A new reference to the answer, 0 with an error, or `host.miss`, borrowed."""
    outcome = UNFIT
    if _find(work, host, current):
        is_announced = field(field(current.prepared, SCHEDULES), SHAPE_PLAN) != host.none
        if is_announced and not current.is_early:
            outcome = _from_root(work, host, current)
        elif not (is_announced and current.blind_key):
            outcome = attempt_call(work, host, current, False)
    if outcome == AGREED:
        answer = _answer(work, host, current)
        if answer == 0 or field(current.owner, FINISHED) == host.none:
            return answer
        finished = call_with(field(current.owner, FINISHED), answer)
        decref(answer)
        return finished
    if outcome == RAISED:
        return 0
    if not can_leave_to_python(work.exception):
        if current.has_met:
            abandon(host)
        return 0
    store(host.state, MET_IN_VAIN, current.has_met)
    return host.miss


@entry
def dispatch(self: int, arguments: int, count: int) -> int:
    """The fields of `Invocation`, from the first, of which those left away are None."""
    work = as_workspace(data_of(field(self, WORKSPACE)))
    host, answer = as_host(work.host), as_host(work.host).miss
    is_over = host.closed or load(host.state, SHUT) or load(host.state, ABANDONED)
    is_free = not (is_over or work.busy or load(host.state, MET_IN_VAIN))
    takes_turn, fallback = field(self, IN_TURN) != work.true, FALLBACK
    if is_free and not (takes_turn and load(host.state, GATE) | load(host.state, COMPILED)):
        current = _as_invocation(_new_invocation())
        for i in range(ARGUMENTS):
            store(address_of(current), i, load(arguments, i) if i < count else host.none)
        is_asynchronous = field(self, FINISHED) != host.none
        current.owner, current.is_early = self, is_asynchronous
        work.busy = 1
        host.users += 1
        store(host.state, COMPILED, takes_turn)
        answer = _run(work, host, current)
        _drop_arrays(current)
        release(0 if current.source == current.x else current.source)
        release(0 if current.target == current.out else current.target)
        release(current.prepared)
        work.busy = 0
        if is_asynchronous and not current.is_early:
            fallback = COMPLETE
            if answer == 0 and error_matches(work.exception) & 1:
                answer = call_with_error(field(self, FAILED))
        elif is_asynchronous and host.offered:
            # No other call may come between the offer and the rest.
            answer = vectorcall(field(self, RESUME), arguments, count, 0)
            if answer == 0:
                abandon(host)
                tell_peers_why(host)
        store(host.state, COMPILED, 0)
        host.users -= 1
    return vectorcall(field(self, fallback), arguments, count, 0) if answer == host.miss else answer
