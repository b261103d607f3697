"""From the arguments of one of mpi4py's collectives to those of the ring's dispatcher.

For a call that is unusual or wrong, it gives MISS before the ranks have met.
"""

from ..mpi4py_calls import DTYPE, REDUCTIONS, SUBJECT, Reader, Spec
from ..records import WORD
from ..schedules import ARGUMENTS
from .language import compiled, entry, on_stack, view_as
from .machine import copy, load, store
from .mpi4py_buffers import NEW, copy_blocks, cut, flat, handle_of, keep, locate, new_words, unpack
from .objects import (
    can_leave_to_python,
    field,
    get,
    get_by_number,
    index_of,
    vectorcall,
)
from .python_api import data_of, decref, from_integer, give, to_integer, type_of
from .strides import overlap

_COLLECTIVE, _X, _OUT, _OP, _ROOT, _AXIS, _CONCAT_AXIS, _, _COUNTS = range(9)
_EXPECTED, _SENT_AT, _RECEIVED_AT = range(ARGUMENTS - 3, ARGUMENTS)
_as_reader, _new_buffer, _as_buffer = view_as(Reader), on_stack(Spec), view_as(Spec)


@compiled
def _new_call(reader: Reader, call: int, collective: int) -> int:
    for place in range(ARGUMENTS):
        store(call, place, reader.none if place else collective)
    return call


@compiled
def _give_whole(reader: Reader, kept: int, buffer: Spec, call: int, place: int) -> bool:
    """Blocks that are not in a row are left to `_run_displaced` or `_join_blocks`."""
    if not buffer.places:
        store(call, place, flat(reader, kept, buffer, buffer.start, buffer.length))
    return load(call, place) != 0


@compiled
def _join_blocks(reader: Reader, kept: int, buffer: Spec, call: int, place: int) -> bool:
    if buffer.places:
        store(call, place, flat(reader, kept, buffer, NEW, buffer.length))
        if load(call, place) and place == _X:
            copy_blocks(reader, buffer, load(call, place), True)
    return load(call, place) != 0


@compiled
def _in_place(reader: Reader, kept: int, buffer: Spec, call: int, place: int) -> bool:
    """`buffer` is the argument at `place`, and holds the other one too."""
    other = _X + _OUT - place
    has_blocks = reader.splits if place == _X else reader.joins
    if reader.splits > has_blocks or not locate(reader, kept, buffer, has_blocks != 0, True):
        return False
    if buffer.places or not _give_whole(reader, kept, buffer, call, place):
        return False
    if reader.splits == reader.joins:
        store(call, other, load(call, place))
    else:
        store(call, other, flat(reader, kept, buffer, buffer.own_start, buffer.own_length))
    return load(call, other) != 0


@compiled
def _read_pair(reader: Reader, kept: int, x: Spec, out: Spec, arguments: int, call: int) -> bool:
    """For a rank that has both buffers."""
    if load(arguments, 0) == reader.in_place or load(arguments, 0) == reader.none:
        return _in_place(reader, kept, out, call, _OUT)
    if load(arguments, 1) == reader.in_place or load(arguments, 1) == reader.none:
        return reader.from_root != 0 and _in_place(reader, kept, x, call, _X)
    if not locate(reader, kept, x, reader.splits != 0 and not reader.counts_at, False):
        return False
    if reader.counts_at:
        length, counts = x.length, load(arguments, reader.counts_at)
        is_each = counts != reader.none and type_of(counts) != type_of(reader.zero)
        if not (is_each and cut(reader, kept, x, counts, reader.none)):
            return False
        if x.length != length:
            return False
    if not locate(reader, kept, out, reader.joins != 0, True):
        return False
    if x.own_length != out.own_length or x.element != out.element:
        return False
    if out.places and not reader.blocks:  # Only Python can fill them later.
        return False
    return _give_whole(reader, kept, x, call, _X) and _give_whole(reader, kept, out, call, _OUT)


@compiled
def _read_arrays(
    reader: Reader, kept: int, x: Spec, out: Spec, arguments: int, call: int, is_root: bool
) -> bool:
    if reader.buffers < 2:
        return reader.buffers == 0 or _in_place(reader, kept, x, call, _X)
    if reader.to_root and not is_root:
        return locate(reader, kept, x, False, False) and _give_whole(reader, kept, x, call, _X)
    if reader.from_root and not is_root:
        is_found = locate(reader, kept, out, False, True)
        return is_found and _give_whole(reader, kept, out, call, _OUT)
    return _read_pair(reader, kept, x, out, arguments, call)


@compiled
def _abstain(reader: Reader, kept: int, subject: int) -> int:
    """Cast the ballot of a rank that cannot run the call, as `mpi.voting` would."""
    if reader.ballot == 0:
        return reader.miss
    store(data_of(reader.ballot), 0, subject)
    call = _new_call(reader, new_words(), reader.allgather)
    store(call, _X, reader.ballot)
    store(call, _OUT, reader.ballots)
    store(call, _AXIS, reader.zero)
    if keep(kept, vectorcall(reader.run, call, _AXIS + 1, 0)) == 0:
        return 0
    for peer in range(reader.size):
        if load(data_of(reader.ballots), peer) != subject:
            return keep(kept, vectorcall(reader.tally, 0, 0, 0))
    return reader.unanimous


@compiled
def _vote(reader: Reader, kept: int, subject: int, element: int, has_data: bool) -> int:
    arguments = new_words()
    store(arguments, 0, keep(kept, from_integer(subject)))
    store(arguments, 1, field(element, DTYPE))
    store(arguments, 2, reader.true if has_data else reader.zero)
    return keep(kept, vectorcall(reader.vote, arguments, 3, 0)) if load(arguments, 0) else 0


@compiled
def _operator(reader: Reader, op: int) -> int:
    """Its row, 0 if it is the program's own, or None if it is no operator."""
    if type_of(op) != reader.op_type:
        return reader.none
    handle = handle_of(reader, op)
    if handle != reader.last_operator:
        reader.last_operator, reader.last_reduced = handle, 0
        reader.its_row = get_by_number(reader.operators, handle)
    return reader.its_row


@compiled
def _reduction(reader: Reader, row: int, element: int) -> int:
    """Its name, or 0."""
    if row != reader.its_row or element != reader.last_reduced:
        reader.last_reduced = element if row == reader.its_row else 0
        reader.its_reduction = get(field(row, REDUCTIONS), field(element, DTYPE)) if row else 0
    return reader.its_reduction


@compiled
def _run(reader: Reader, kept: int, run: int, call: int, sent: int, expected: int) -> int:
    """Each of the last two is a list of counts, or 0."""
    if reader.splits or reader.joins:
        store(call, _AXIS, reader.zero)
    if reader.splits and reader.joins:
        store(call, _CONCAT_AXIS, reader.zero)
    if reader.drops_result:
        store(call, _OUT, reader.none)
    store(call, _COUNTS, sent if sent else reader.none)
    store(call, _EXPECTED, expected if expected else reader.none)
    count = ARGUMENTS
    while load(call, count - 1) == reader.none:
        count -= 1
    # Reading the arguments may have let in the ring's thread, which can close this way.
    if not reader.blocks and get(reader.runners, reader.handle) == 0:
        return reader.miss
    result = keep(kept, vectorcall(run, call, count, 0))
    return reader.done if result and result != reader.miss and reader.blocks else result


@compiled
def _missed(reader: Reader) -> int:
    return reader.miss if can_leave_to_python(reader.exception) else 0


@compiled
def _point_at_blocks(reader: Reader, kept: int, buffer: Spec, call: int, place: int) -> bool:
    if buffer.places:
        store(call, _SENT_AT if place == _X else _RECEIVED_AT, buffer.places)
        store(call, place, flat(reader, kept, buffer, 0, buffer.length))
    return load(call, place) != 0


@compiled
def _run_displaced(reader: Reader, kept: int, call: int, x: Spec, out: Spec, sent: int) -> int:
    """With the blocks where they lie. After MISS, the call can be made again in another way."""
    if not reader.run_displaced or x.length * x.itemsize > x.room:
        return reader.miss
    if out.length * out.itemsize > out.room:
        return reader.miss
    if x.room and out.room and overlap(data_of(x.array), x.room, data_of(out.array), out.room):
        return reader.miss
    displaced = new_words()
    copy(displaced, call, ARGUMENTS * WORD)
    if not _point_at_blocks(reader, kept, x, displaced, _X):
        return _missed(reader)
    if not _point_at_blocks(reader, kept, out, displaced, _OUT):
        return _missed(reader)
    return _run(reader, kept, reader.run_displaced, displaced, sent, out.counts)


@compiled
def _call(reader: Reader, kept: int, arguments: int) -> int:
    """A borrowed reference, or 0."""
    x, out = _as_buffer(_new_buffer()), _as_buffer(_new_buffer())
    call, root, operator = _new_call(reader, new_words(), reader.collective), 0, 0
    if reader.root_at:
        root = index_of(load(arguments, reader.root_at), 0)
        store(call, _ROOT, keep(kept, from_integer(root)) if 0 <= root < reader.size else 0)
        if load(call, _ROOT) == 0:
            return _missed(reader)
    if reader.op_at:
        operator = _operator(reader, load(arguments, reader.op_at))
        if operator == reader.none:
            return _missed(reader)
    subject = reader.subject + root + (to_integer(field(operator, SUBJECT)) if operator else 0)
    for place in range(reader.buffers):
        if not unpack(reader, kept, out if place else x, load(arguments, place)):
            return _missed(reader)
    if x.is_derived or out.is_derived:
        return _abstain(reader, kept, subject)
    if not _read_arrays(reader, kept, x, out, arguments, call, root == reader.rank):
        return _missed(reader)
    element = x.element if x.itemsize else out.element
    if reader.op_at:
        store(call, _OP, _reduction(reader, operator, element))
        if load(call, _OP) == 0:
            return _abstain(reader, kept, subject)
    sent = x.counts if x.itemsize or not reader.splits else out.counts
    if x.places or out.places:
        answer = _run_displaced(reader, kept, call, x, out, sent)
        if answer != reader.miss:
            return answer
        if not _join_blocks(reader, kept, x, call, _X):
            return _missed(reader)
        if not _join_blocks(reader, kept, out, call, _OUT):
            return _missed(reader)
    if reader.always_votes and element:
        reason = _vote(reader, kept, subject, element, x.length + out.length > 0)
        if reason != reader.none:
            return reason
    answer = _run(reader, kept, reader.run, call, sent, out.counts)
    if answer and out.places:
        copy_blocks(reader, out, load(call, _OUT), False)
    return answer


@entry
def call_for_mpi4py(self: int, arguments: int, count: int) -> int:
    """All of the method's arguments, in order. `mpi.shortcuts` says what comes back."""
    kept = new_words()
    answer = _call(_as_reader(data_of(field(self, 0))), kept, arguments)
    give(answer)
    for place in range(load(kept, 0)):
        decref(load(kept, place + 1))
    return answer
