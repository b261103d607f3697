"""Running a `Program`."""

import ctypes
from typing import Any

from llvmlite import ir

from ..programs import (
    APPLY,
    AWAIT,
    BEATS,
    BLOCK,
    CHECK,
    CHUNKS,
    EVERY_BEAT,
    FINISH,
    GUARD,
    HEAD_WORDS,
    IN_OUT,
    IN_PLACE,
    IN_X,
    PLACES,
    SEND,
    SIGNAL,
    STAMP,
    Location,
    Network,
    Program,
    Step,
    Term,
)
from ..records import WORD, Frame, Host
from ..schedules import Plan, Region
from .announcing import _find_region
from .doorbell import wake_all
from .language import I64, address_of, compiled, primitive, view_as
from .machine import (
    I32,
    Builder,
    copy,
    fence,
    load,
    load_acquire,
    pointer,
    store,
    store_release,
    swap_float_mode,
)
from .steps import AGREED, DISAGREED, RAISED
from .vectors import apply
from .waiting import end_wait, in_python, linger, pause_briefly, release_gil

_PLACES_AT, _PLACE_BYTES = ctypes.sizeof(Step), ctypes.sizeof(Location)
_STEP_BYTES = _PLACES_AT + PLACES * _PLACE_BYTES
_DONE_AT = Network.done.offset  # type: ignore[attr-defined]
_TERM_BYTES = ctypes.sizeof(Term)
_MOST_ARGUMENTS = 7

_as_network, _as_program, _as_term = view_as(Network), view_as(Program), view_as(Term)
_as_step, _as_location, _as_region = view_as(Step), view_as(Location), view_as(Region)


@primitive
def call_pending(b: Builder, pending: Any) -> Any:
    """Call the C function at `pending` with the words after it, of which it may ignore some."""
    function, *arguments = (
        b.load(pointer(b, b.add(pending, I64(n * WORD)))) for n in range(1 + _MOST_ARGUMENTS)
    )
    kind = ir.FunctionType(I32, [I64] * _MOST_ARGUMENTS)
    return b.sext(b.call(pointer(b, function, kind), arguments), I64)


@compiled
def _mpi(
    host: Host, frame: Frame, network: Network, function: int, first: int, second: int, third: int
) -> bool:
    """Call `function`, whose later arguments are in place. False if that raised."""
    store(network.pending, 0, function)
    store(network.pending, 1, first)
    store(network.pending, 2, second)
    store(network.pending, 3, third)
    if network.relay == 0:
        network.error = call_pending(network.pending)
    elif not in_python(host, frame, network.relay):
        return False
    return network.error == 0 or in_python(host, frame, network.complain)


@compiled
def _begin(
    host: Host, frame: Frame, network: Network, step: Step, data: int, nbytes: int, request: int
) -> bool:
    store(network.pending, 4, step.subject)
    store(network.pending, 5, step.detail)
    store(network.pending, 6, network.communicator)
    store(network.pending, 7, request)
    network.unfinished += 1
    network.done = 1
    if step.action == SEND:
        network.messages_sent += 1
        network.bytes_sent += nbytes
    function = network.isend if step.action == SEND else network.irecv
    return _mpi(host, frame, network, function, data, nbytes, network.byte)


@compiled
def _finish(host: Host, frame: Frame, network: Network, request: int) -> bool:
    done = address_of(network) + _DONE_AT
    while _mpi(host, frame, network, network.test, request, done, network.status):
        if network.done != 0:
            network.unfinished -= 1
            end_wait(frame)
            return True
        if not (pause_briefly(host, frame) or linger(host, frame)):
            break
    return False


@compiled
def _await(host: Host, frame: Frame, network: Network, flag: int) -> bool:
    while load_acquire(flag) < network.beat:
        # MPI moves a message only while it is called, and another host may be waiting for one.
        if network.unfinished != 0:
            store(network.pending, 4, address_of(network) + _DONE_AT)
            store(network.pending, 5, network.status)
            rank, tag, communicator = network.rank, network.tag, network.communicator
            if not _mpi(host, frame, network, network.iprobe, rank, tag, communicator):
                return False
        if not (pause_briefly(host, frame) or linger(host, frame)):
            return False
    end_wait(frame)
    return True


@compiled
def _address(frame: Frame, step: Step, index: int, chunk: int) -> int:
    place = _as_location(address_of(step) + _PLACES_AT + index * _PLACE_BYTES)
    base = frame.x if place.base == IN_X else frame.out if place.base == IN_OUT else 0
    turn = chunk if chunk < place.period else chunk % place.period
    return base + place.offset + turn * place.stride


@compiled
def _compute(frame: Frame, step: Step, chunk: int, count: int) -> None:
    first, second = _address(frame, step, 0, chunk), _address(frame, step, 1, chunk)
    if step.action == APPLY:
        target, twin = _address(frame, step, 2, chunk), _address(frame, step, 3, chunk)
        mode = swap_float_mode(0)
        apply(step.subject, first, second, target, twin, count, step.detail)
        swap_float_mode(mode)
    elif first != second:
        copy(second, first, count)


@compiled
def _transfer(
    host: Host, frame: Frame, network: Network, step: Step, chunk: int, nbytes: int
) -> bool:
    """Begin or finish the fewest nearly equal messages that hold `nbytes`."""
    data, each = _address(frame, step, 0, chunk), nbytes
    request = data if step.action == FINISH else _address(frame, step, 1, chunk)
    if nbytes > step.longest:
        each = (nbytes - 1) // ((nbytes - 1) // step.longest + 1) + 1
    while nbytes > 0:
        if step.action == FINISH:
            if not _finish(host, frame, network, request):
                return False
        elif not _begin(host, frame, network, step, data, min(each, nbytes), request):
            return False
        data, request, nbytes = data + each, request + WORD, nbytes - each
    return True


@compiled
def _take(
    host: Host, frame: Frame, network: Network, step: Step, chunk: int, signature: int, outcome: int
) -> int:
    """Take one step. Ranks that disagree still exchange notes, but touch no array."""
    count = step.scale * min(step.width, step.limit - chunk * step.stride)
    if count <= 0:
        return outcome
    action, first, went_well = step.action, _address(frame, step, 0, chunk), True
    if action <= APPLY:
        if outcome == AGREED:
            _compute(frame, step, chunk, count)
    elif action <= FINISH:
        went_well = _transfer(host, frame, network, step, chunk, count)
    elif action == STAMP:
        store(first, 0, signature)
        store(first, 1, outcome)
    elif action == CHECK:
        if load(first, 0) != signature or load(first, 1) != AGREED:
            return DISAGREED
    elif action == SIGNAL:
        store_release(first, network.beat)
        wake_all(host)
    elif action == AWAIT:
        went_well = _await(host, frame, network, first)
    elif action == GUARD:
        fence()
        while went_well and load_acquire(host.deserter) != 0:
            went_well = linger(host, frame)
    return outcome if went_well else RAISED


@compiled
def _play(host: Host, frame: Frame, program: Program, signature: int) -> int:
    network, outcome = _as_network(program.network), AGREED
    chunks = load(program.words, CHUNKS)
    for beat in range(load(program.words, BEATS)):
        network.beat += 1
        for index in range(program.length):
            step = _as_step(program.steps + index * _STEP_BYTES)
            chunk = 0 if step.phase == EVERY_BEAT else beat - step.phase
            if 0 <= chunk < chunks:
                outcome = _take(host, frame, network, step, chunk, signature, outcome)
                if outcome == RAISED:
                    return RAISED
    return outcome


@compiled
def _bind(program: Program, plan: Plan, in_place: int) -> None:
    """Fill in the lengths of the call at hand, unless they are those of the last."""
    words, total = program.words, 0
    is_same = load(words, BLOCK) == plan.block and load(words, IN_PLACE) == in_place
    if is_same and not program.varies:
        return
    store(words, BLOCK, plan.block)
    store(words, IN_PLACE, in_place)
    for index in range(program.term_count):
        term = _as_term(program.terms + index * _TERM_BYTES)
        value = load(words, term.source) if term.source >= 0 else load(plan.parts, ~term.source)
        total += term.factor * value
        if term.target != 0:
            divisor = load(words, term.divisor)  # That of an empty call's chunks is 0.
            store(words, term.target, total // divisor if divisor > 1 else total)
            total = 0


@compiled
def _tell_origin(host: Host, frame: Frame, program: Program) -> None:
    region, origin = (
        _find_region(host, frame.x),
        program.origins + host.rank * program.origin_stride,
    )
    frame.x_base = _as_region(region).start if region else 0
    store(origin, 0, _as_region(region).name if region else 0)
    store(origin, 1, frame.x - frame.x_base)


@compiled
def _finds_all_inputs(host: Host, frame: Frame, program: Program) -> bool:
    """Whether they lie in one mapping, so that this rank can reach them. The same on the host."""
    words, name = _as_program(program.mapped).words, load(program.origins, 0)
    for seat in range(host.size):
        origin = program.origins + seat * program.origin_stride
        if name == 0 or load(origin, 0) != name:
            return False
        store(words, HEAD_WORDS + seat, frame.x_base + load(origin, 1))
    return True


@compiled
def run_program(host: Host, frame: Frame, plan: Plan) -> int:
    address = plan.program
    program = _as_program(address)
    if program.mapped != 0:
        _tell_origin(host, frame, program)
    # MPI may wait for a lock whose holder is calling back into Python.
    release_gil(frame)
    if program.before != 0:
        outcome = _play(host, frame, _as_program(program.before), plan.signature)
        if outcome != AGREED:
            return outcome
    if program.mapped != 0 and _finds_all_inputs(host, frame, program):
        address = program.mapped
    _bind(_as_program(address), plan, 1 if frame.x == frame.out else 0)
    return _play(host, frame, _as_program(address), plan.signature)
