"""Running a prepared call on the arrays at hand."""

from ....transport.state import CALLS, NO_PLAN
from ...prepared import HISTORY_LENGTH, MOST_AXES, PreparedCall
from ...routing import (
    ABSENT,
    COUNTS_STAGE,
    FORTRAN_ORDER,
    NO_AXIS,
    PART_WORDS,
    RECEIVE_START,
    SEND_START,
    Routing,
)
from ..records import WORD, Host
from ..schedules import COUNTS, HISTORY, MOST_BYTES, ROWS, SHAPES, Invocation, Workspace
from .collectives import aim, known_plan, run_plan, run_schedule
from .early import offer_early, takes_one_meeting
from .language import compiled, on_stack
from .machine import copy, load, store
from .objects import (
    are_equal,
    assign,
    dtype_of,
    field,
    is_only_padded,
    item,
    ndim_of,
    new_from_descr,
    set_item,
    shape_of,
    vectorcall,
)
from .paging import LEAST_PAGED_BYTES, provide_pages
from .python_api import (
    call,
    call_with,
    data_of,
    decref,
    give,
    is_contiguous,
    is_fortran,
    is_writeable,
    to_integer,
)
from .roll_call import all_are_present
from .routing import as_routing, measure, route, runs_in_place, sign, tell, words_at
from .steps import AGREED, DISAGREED, RAISED, as_plan
from .waiting import as_frame, hold_gil, new_frame

UNFIT = RAISED + 1
"""Beside the outcomes of a meeting: the call is for Python. It may come with an error."""

WORDS, DTYPE, NEW_DTYPE, PRESENT, PACK, UNPACK, SCHEDULES = map(
    PreparedCall._fields.index,
    ("words", "dtype", "new_dtype", "present", "pack", "unpack", "schedules"),
)
DATA_SCHEDULE, COUNTS_PLAN, SHAPE_PLAN = range(3)

_LARGEST_GUESS = 64 << 10
_scratch = on_stack(Invocation)


@compiled
def routing_of(prepared: int) -> int:
    return data_of(field(prepared, WORDS))


@compiled
def enter(work: Workspace, host: Host, current: Invocation) -> None:
    """Count the call ahead of its first meeting, as `Agreement.enter` does."""
    if not current.has_met:
        current.has_met = 1
        calls = load(host.state, CALLS) + 1
        store(host.state, CALLS, calls)
        slot, ndim = calls % HISTORY_LENGTH, as_routing(routing_of(current.prepared)).ndim
        if item(field(current.owner, HISTORY), slot) != current.prepared:
            set_item(field(current.owner, HISTORY), slot, give(current.prepared))
        shapes = data_of(field(current.owner, SHAPES))
        for axis in range(ndim):
            store(shapes, slot * MOST_AXES + axis, load(work.shape, axis))


@compiled
def _call_with(function: int, first: int, second: int, third: int) -> int:
    """`function` of two arguments, or of three unless `third` is 0."""
    arguments = _scratch()
    store(arguments, 0, first)
    store(arguments, 1, second)
    store(arguments, 2, third)
    return vectorcall(function, arguments, 3 if third else 2, 0)


@compiled
def _new_result(work: Workspace, host: Host, prepared: int, ndim: int) -> int:
    make = field(prepared, NEW_DTYPE)
    dtype = give(field(prepared, DTYPE)) if make == host.none else call(make)
    if dtype == 0:
        return 0
    return new_from_descr(work.new_array, host.ndarray, dtype, ndim, work.result, 0, 0)


@compiled
def _bytes_of(routing: Routing, shape: int) -> int:
    nbytes = routing.itemsize
    for axis in range(routing.ndim):
        nbytes *= load(shape, axis)
    return nbytes


@compiled
def _pieces(shape: int, axis: int) -> int:
    """How many pieces a block along `axis` has; 1 for NO_AXIS, and for an empty array."""
    count = 1
    for earlier in range(axis):
        count *= load(shape, earlier)
    return max(count, 1)


@compiled
def _can_take_result(work: Workspace, routing: Routing, prepared: int, target: int) -> bool:
    if ndim_of(target) != routing.ndim or not is_writeable(target):
        return False
    for axis in range(routing.ndim):
        if load(shape_of(target), axis) != load(work.result, axis):
            return False
    return are_equal(dtype_of(target), field(prepared, DTYPE))


@compiled
def _can_fill(host: Host, routing: Routing, target: int) -> bool:
    if target == host.none or not routing.fills_in_place:
        return False
    return not routing.has_gaps or is_only_padded(target)


@compiled
def _is_fortran(host: Host, array: int) -> bool:
    return array != host.none and is_fortran(array)


@compiled
def _runs_transposed(work: Workspace, host: Host, current: Invocation, routing: Routing) -> bool:
    """A call without blocks can take arrays in Fortran's order as they lie, if all ranks do."""
    if routing.ndim < 2 or routing.keeps_c_order or max(routing.split, routing.join) != NO_AXIS:
        return False
    if routing.has_input and not _is_fortran(host, current.source):
        return False
    if routing.has_result and not (
        _can_fill(host, routing, current.target) and _is_fortran(host, current.target)
    ):
        return False
    if routing.has_input and routing.has_result:
        distance = abs(data_of(current.target) - data_of(current.source))
        return not 0 < distance < _bytes_of(routing, work.shape)
    return True


@compiled
def _lay_out(
    work: Workspace, host: Host, current: Invocation, routing: Routing, is_transposed: bool
) -> bool:
    """Make the flat arrays that the backend works on, as `layout.run` does."""
    prepared, source, target = current.prepared, current.source, current.target
    if routing.has_result:
        if target != host.none and not _can_take_result(work, routing, prepared, target):
            return False
        if is_transposed or (_can_fill(host, routing, target) and is_contiguous(target)):
            current.received = target
        else:
            current.received = _new_result(work, host, prepared, routing.ndim)
        if current.received == 0:
            return False
        nbytes = _bytes_of(routing, work.result)
        # In place, a rank that only has its own data writes nothing, and it may be a file's.
        is_written = routing.size > 1 and not (routing.from_root and routing.rank == routing.root)
        if nbytes >= LEAST_PAGED_BYTES and (is_written or current.received != target):
            frame = as_frame(new_frame())
            provide_pages(frame, data_of(current.received), nbytes)
            hold_gil(frame)
    if not routing.has_input:
        return True
    if field(prepared, PACK) != host.none:
        current.sent = _call_with(field(prepared, PACK), source, field(current.owner, COUNTS), 0)
        return current.sent != 0
    is_usable = is_transposed or is_contiguous(source)
    if is_usable and current.received == target:
        offset = data_of(target) - data_of(source)
        if -_bytes_of(routing, work.result) < offset < _bytes_of(routing, work.shape):
            is_usable = runs_in_place(routing, words_at(work.parts), 1, offset) != 0
    current.sent = source if is_usable else call_with(host.copy, source)
    return current.sent != 0


@compiled
def _is_brief(host: Host, schedule: int, block: int) -> bool:
    words = known_plan(schedule, block)
    return words != host.none and takes_one_meeting(host, as_plan(data_of(words)), block)


@compiled
def _may_wait(work: Workspace, host: Host, current: Invocation, routing: Routing) -> bool:
    """An asynchronous call may if it is short, and all ranks are in it."""
    if current.is_early and host.size == work.size:
        copies = work.size if routing.split == NO_AXIS and routing.join != NO_AXIS else 1
        if copies * _bytes_of(routing, work.shape) <= to_integer(field(current.owner, MOST_BYTES)):
            current.is_early = not all_are_present(host)
    return not current.is_early


@compiled
def _brings_expected(work: Workspace, host: Host, expected: int) -> bool:
    for peer in range(0 if expected == host.none else work.size):
        if to_integer(item(expected, peer)) != load(work.rows, peer):
            return False
    return True


@compiled
def _displace(work: Workspace, host: Host, starts: int, word: int, itemsize: int) -> None:
    for peer in range(0 if starts == host.none else work.size):
        store(work.parts, peer * PART_WORDS + word, to_integer(item(starts, peer)) * itemsize)


@compiled
def attempt_call(work: Workspace, host: Host, current: Invocation, is_guess: bool) -> int:
    """Meet the other ranks with the shape at `work.shape`, and run the call if they agree."""
    routing, schedules = (
        as_routing(routing_of(current.prepared)),
        field(current.prepared, SCHEDULES),
    )
    shape, counts = words_at(work.shape), words_at(work.counts)
    told, heard = words_at(work.told), words_at(work.heard)
    signature = sign(routing, shape, counts, current.counts != host.none)
    if signature == NO_PLAN or (routing.exchanges and not _may_wait(work, host, current, routing)):
        return UNFIT
    # Routing takes time for each rank, and a loop often repeats its call.
    if routing.uneven or work.routed != signature ^ current.collective:
        tell(routing, shape, counts, told, heard)
        if routing.exchanges:
            plan = as_plan(data_of(field(schedules, COUNTS_PLAN)))
            plan.signature = signature ^ COUNTS_STAGE
            enter(work, host, current)
            outcome = run_plan(host, plan, work.told, work.heard)
            if outcome != AGREED:
                return outcome
        measure(routing, shape, heard, words_at(work.rows), words_at(work.result))
        work.block = route(routing, shape, told, heard, routing.itemsize, words_at(work.parts))
        _displace(work, host, current.sent_at, SEND_START, routing.itemsize)
        _displace(work, host, current.received_at, RECEIVE_START, routing.itemsize)
        work.routed = 0 if routing.uneven else signature ^ current.collective
    block = work.block
    if block == ABSENT or 0 < routing.longest < block:
        return UNFIT
    if not _brings_expected(work, host, current.expected):
        return UNFIT
    if is_guess and block > _LARGEST_GUESS and not routing.exchanges:
        return UNFIT
    schedule = field(schedules, DATA_SCHEDULE)
    if current.is_early and not (
        _is_brief(host, schedule, block) or _may_wait(work, host, current, routing)
    ):
        return UNFIT
    is_transposed = _runs_transposed(work, host, current, routing)
    signature ^= FORTRAN_ORDER * is_transposed
    if not _lay_out(work, host, current, routing, is_transposed):
        return UNFIT
    if routing.interleaves and block:
        work.x_pieces, work.out_pieces = (
            _pieces(work.shape, routing.split),
            _pieces(work.result, routing.join),
        )
        work.x_stride = _bytes_of(routing, work.shape) // work.x_pieces
        work.out_stride = _bytes_of(routing, work.result) // work.out_pieces
    if current.is_early:
        plan = as_plan(data_of(known_plan(schedule, block)))
        aim(work, plan, signature, block)
        if not offer_early(host, plan, data_of(current.sent) if current.sent else 0):
            return UNFIT
        work.x_pieces = plan.x_pieces
    enter(work, host, current)
    outcome = run_schedule(work, host, schedule, signature, block, current.sent, current.received)
    if is_transposed and outcome == DISAGREED:
        routing.keeps_c_order = 1
    return outcome


@compiled
def delivered(work: Workspace, host: Host, current: Invocation) -> int:
    """A new reference to the array that has the result, which is the target if there is one."""
    prepared, place = current.prepared, current.target
    unpack = field(prepared, UNPACK)
    if unpack == host.none:
        if place == host.none or place == current.received:
            return give(current.received)
        # The status is a C int.
        return 0 if assign(place, host.ellipsis, current.received) & 1 else give(place)
    ndim = as_routing(routing_of(prepared)).ndim
    place = _new_result(work, host, prepared, ndim) if place == host.none else give(place)
    done = _call_with(unpack, current.received, place, field(current.owner, ROWS)) if place else 0
    decref(done if done else place)
    return place if done else 0


@compiled
def copy_shape(target: int, source: int, ndim: int) -> None:
    store(target, 0, 1)  # A scalar is gathered as one row.
    copy(target, source, ndim * WORD)
