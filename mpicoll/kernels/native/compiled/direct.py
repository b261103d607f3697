"""Collectives that read the peers' arrays where they lie, after the announcements."""

from ..records import Frame, Host
from ..schedules import Plan
from .announcing import as_announcement, heard
from .folding import fold
from .language import compiled
from .machine import copy, fence, load, load_acquire, read_process, store
from .staged import slice_width
from .steps import DISAGREED, PART_BYTES, RAISED, as_part, meet, neighbour
from .waiting import linger

_PUSH_BYTES = 16 << 10
_PAIR_PUSH_BYTES = 256 << 10
_LONGEST_READ = 1 << 30


@compiled
def _confirm(host: Host, frame: Frame, succeeded: bool) -> int:
    """Meet once all have read, and make sure that every owner was still in the call."""
    outcome = meet(host, frame, succeeded)
    if outcome == RAISED:
        return RAISED
    fence()
    while load_acquire(host.deserter) != 0:
        if not linger(host, frame):
            return RAISED
    return outcome if succeeded else DISAGREED


@compiled
def _read_private(pid: int, target: int, source: int, nbytes: int) -> bool:
    done = 0
    while done < nbytes:
        got = read_process(pid, target + done, source + done, min(nbytes - done, _LONGEST_READ))
        if got <= 0:
            return False
        done += got
    return True


@compiled
def pull(host: Host, frame: Frame, plan: Plan, mapped: bool) -> int:
    """Copy each part straight from its owner. DISAGREED if the kernel refused any rank that."""
    succeeded = True
    for distance in range(host.size):
        peer = neighbour(host, distance)
        part, told = as_part(plan.parts + peer * PART_BYTES), as_announcement(heard(host, peer))
        target, nbytes = frame.out + part.receive_start, part.receive_bytes
        if distance > 0 and not mapped:
            succeeded &= _read_private(load(host.pids, peer), target, told.address, nbytes)
        else:
            source = frame.x_base + told.x_offset if distance else told.address
            if nbytes > 0 and target != source:
                copy(target, source, nbytes)
    return _confirm(host, frame, succeeded)


@compiled
def _fold_inputs(
    host: Host, frame: Frame, plan: Plan, start: int, nbytes: int, target: int, second: int
) -> None:
    for peer in range(host.size):
        offset = as_announcement(heard(host, peer)).x_offset
        store(host.sources, peer, frame.x_base + offset + start)
    fold(host, plan, nbytes, target, second)


@compiled
def fold_mapped(host: Host, frame: Frame, plan: Plan) -> int:
    """Reduce this rank's result from the mapped inputs."""
    nbytes = as_part(plan.parts).receive_bytes
    _fold_inputs(host, frame, plan, 0, nbytes, frame.out, frame.out)
    return _confirm(host, frame, True)


@compiled
def _result_of(host: Host, frame: Frame, peer: int) -> int:
    return frame.out_base + as_announcement(heard(host, peer)).out_offset


@compiled
def fold_and_push(host: Host, frame: Frame, plan: Plan) -> int:
    """Reduce one slice of the mapped inputs, into every rank's mapped result."""
    width = slice_width(plan.block, host.size)
    start = host.rank * width
    stop = min(start + width, plan.block)
    # This is safe in place, as each slice is read and written by its own rank alone.
    first = _result_of(host, frame, plan.root if plan.to_root else host.rank)
    second = first if plan.to_root else _result_of(host, frame, neighbour(host, 1))
    # A rank that has given up on the call may be using its array for something else.
    while start < stop and load_acquire(host.deserter) == 0:
        nbytes = min(stop - start, _PAIR_PUSH_BYTES if host.size == 2 else _PUSH_BYTES)
        _fold_inputs(host, frame, plan, start, nbytes, first + start, second + start)
        if plan.to_root == 0:
            for distance in range(2, host.size):
                target = _result_of(host, frame, neighbour(host, distance))
                copy(target + start, first + start, nbytes)
        start += nbytes
    return _confirm(host, frame, True)
