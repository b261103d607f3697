"""Memory, atomics and the floating-point mode. All that differs between processors is here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

from ..records import LINE, WORD
from .language import I64, primitive

I1, I8, I32 = ir.IntType(1), ir.IntType(8), ir.IntType(32)
_CACHE_LINE = ir.VectorType(I64, LINE // WORD)
_ODD_MULTIPLIER = 0x9E3779B97F4A7C15
_MXCSR_DEFAULT, _MXCSR_CONTROLS = 0x1F80, 0xFFC0
_CLOCK_MONOTONIC = 1
_ARM_FULL_SYSTEM = 15
_FUTEX_ON_X86, _FUTEX_ON_ARM = 202, 98
_FUTEX_WAIT_BITSET, _FUTEX_WAKE_BITSET = 9, 10
_EVERY_SLEEPER = 2**31 - 1
_AHEAD_BYTES = 4096
"""The processor's own prefetching is too short for lines in the cache of a distant core."""
_READ_DATA_AND_KEEP = 0, 3, 1
_PAGE, _SLOW_LEADS = 4096, 31
"""On Zen 3, glibc's memcpy is 16 times slower if the target lies up to so many bytes further into
its page than the source. Two arrays that are allocated in a row often do."""

Builder: TypeAlias = Any
"""An llvmlite.ir.IRBuilder."""


def pointer(b: Builder, address: Any, kind: Any = I64) -> Any:
    return b.inttoptr(address, kind.as_pointer())


@contextmanager
def counting(b: Builder, start: Any, stop: Any, step: int) -> Iterator[Any]:
    """A loop from `start` up to `stop`."""
    before = b.block
    test, body, after = (b.append_basic_block() for _ in range(3))
    b.branch(test)
    b.position_at_end(test)
    index = b.phi(I64)
    index.add_incoming(start, before)
    b.cbranch(b.icmp_signed("<", index, stop), body, after)
    b.position_at_end(body)
    yield index
    index.add_incoming(b.add(index, I64(step)), b.block)
    b.branch(test)
    b.position_at_end(after)


def _call(b: Builder, name: str, *arguments: Any, result: Any = None) -> Any:
    kind = ir.FunctionType(result or ir.VoidType(), [each.type for each in arguments])
    return b.call(b.module.globals.get(name) or ir.Function(b.module, kind, name), arguments)


def read_ahead(b: Builder, place: Any) -> None:
    """Ask for the line that a loop which has reached `place` will need soon. It cannot fault."""
    later = pointer(b, b.add(b.ptrtoint(place, I64), I64(_AHEAD_BYTES)))
    _call(b, "llvm.prefetch.p0", later, *map(I32, _READ_DATA_AND_KEEP))


@primitive
def claim_line(b: Builder, address: Any) -> None:
    """Ask for a cache line that is soon to be written. It cannot fault."""
    _call(b, "llvm.prefetch.p0", pointer(b, address), I32(1), *map(I32, _READ_DATA_AND_KEEP[1:]))


def _is_x86(b: Builder) -> bool:
    return bool(b.module.triple.startswith("x86_64"))


def _word(b: Builder, address: Any, index: Any) -> Any:
    return pointer(b, b.add(address, b.mul(index, I64(WORD))))


@primitive
def load(b: Builder, address: Any, index: Any) -> Any:
    return b.load(_word(b, address, index))


@primitive
def store(b: Builder, address: Any, index: Any, value: Any) -> None:
    b.store(value, _word(b, address, index))


@primitive
def load_int32(b: Builder, address: Any) -> Any:
    return b.sext(b.load(pointer(b, address, I32)), I64)


@primitive
def load_acquire(b: Builder, address: Any) -> Any:
    return b.load_atomic(pointer(b, address), "acquire", WORD)


@primitive
def store_release(b: Builder, address: Any, value: Any) -> None:
    b.store_atomic(value, pointer(b, address), "release", WORD)


@primitive
def fetch_add(b: Builder, address: Any, value: Any) -> Any:
    return b.atomic_rmw("add", pointer(b, address), value, "seq_cst")


@primitive
def compare_and_swap(b: Builder, address: Any, expected: Any, value: Any) -> Any:
    outcome = b.cmpxchg(pointer(b, address), expected, value, "seq_cst", "seq_cst")
    return b.zext(b.extract_value(outcome, 1), I64)


@primitive
def fetch_and(b: Builder, address: Any, value: Any) -> Any:
    return b.atomic_rmw("and", pointer(b, address), value, "seq_cst")


@primitive
def fetch_or(b: Builder, address: Any, value: Any) -> Any:
    return b.atomic_rmw("or", pointer(b, address), value, "seq_cst")


@primitive
def fence(b: Builder) -> None:
    b.fence("seq_cst")


@primitive
def relax(b: Builder) -> None:
    if _is_x86(b):
        _call(b, "llvm.x86.sse2.pause")
    else:
        # `yield` takes no time at all on Neoverse cores.
        _call(b, "llvm.aarch64.isb", I32(_ARM_FULL_SYSTEM))


def _futex(b: Builder, address: Any, action: int, value: Any, time: Any, bits: Any) -> None:
    number = I64(_FUTEX_ON_X86 if _is_x86(b) else _FUTEX_ON_ARM)
    _call(b, "syscall", number, address, I64(action), value, time, I64(0), bits, result=I64)


@primitive
def futex_wait(b: Builder, address: Any, expected: Any, deadline: Any, bits: Any) -> None:
    """If the low half of the word is as `expected`, sleep until woken or until `nanoseconds()`."""
    time = b.ptrtoint(b.alloca(I64, 2), I64)
    for i, part in enumerate((b.udiv, b.urem)):
        b.store(part(deadline, I64(10**9)), _word(b, time, I64(i)))
    _futex(b, address, _FUTEX_WAIT_BITSET, expected, time, bits)


@primitive
def futex_wake(b: Builder, address: Any, bits: Any) -> None:
    """Wake all that sleep at `address` with any of `bits`."""
    _futex(b, address, _FUTEX_WAKE_BITSET, I64(_EVERY_SLEEPER), I64(0), bits)


@primitive
def mix(b: Builder, state: Any, value: Any) -> Any:
    """One step of a 64-bit hash."""
    product = b.mul(b.xor(state, value), I64(_ODD_MULTIPLIER))
    return b.xor(product, b.lshr(product, I64(32)))


@primitive
def nanoseconds(b: Builder) -> Any:
    time = b.ptrtoint(b.alloca(I64, 2), I64)
    _call(b, "clock_gettime", I64(_CLOCK_MONOTONIC), time)
    seconds, rest = (b.load(_word(b, time, I64(i))) for i in range(2))
    return b.add(b.mul(seconds, I64(10**9)), rest)


@primitive
def call_mpi(
    b: Builder, function: Any, w1: Any, w2: Any, w3: Any, w4: Any, w5: Any, w6: Any, w7: Any
) -> Any:
    """Call a C function that gives an int. It may ignore the later words."""
    kind = ir.FunctionType(I32, [I64] * 7)
    return b.sext(b.call(pointer(b, function, kind), [w1, w2, w3, w4, w5, w6, w7]), I64)


@primitive
def read_process(b: Builder, pid: Any, target: Any, source: Any, nbytes: Any) -> Any:
    """How many bytes at `source` in process `pid` could be copied, or -1."""
    vectors = b.ptrtoint(b.alloca(I64, 4), I64)
    for i, value in enumerate((target, nbytes, source, nbytes)):
        b.store(value, _word(b, vectors, I64(i)))
    remote = b.add(vectors, I64(2 * WORD))
    return _call(b, "process_vm_readv", pid, vectors, I64(1), remote, I64(1), I64(0), result=I64)


def _copy(b: Builder, target: Any, source: Any, nbytes: Any) -> None:
    ends = pointer(b, target, I8), pointer(b, source, I8)
    _call(b, "llvm.memcpy.p0.p0.i64", *ends, nbytes, I1(0))


def _copy_lines(b: Builder, target: Any, source: Any, nbytes: Any, bypasses: bool) -> None:
    head = b.and_(b.neg(target), I64(LINE - 1))
    head = b.select(b.icmp_signed("<", head, nbytes), head, nbytes)
    tail = b.add(head, b.and_(b.sub(nbytes, head), I64(-LINE)))
    _copy(b, target, source, head)
    with counting(b, head, tail, LINE) as offset:
        line = b.load(pointer(b, b.add(source, offset), _CACHE_LINE), align=1)
        stored = b.store(line, pointer(b, b.add(target, offset), _CACHE_LINE), align=LINE)
        if bypasses:
            stored.set_metadata("nontemporal", b.module.add_metadata([I32(1)]))
    _copy(b, b.add(target, tail), b.add(source, tail), b.sub(nbytes, tail))


@primitive
def copy(b: Builder, target: Any, source: Any, nbytes: Any) -> None:
    lead = b.and_(b.sub(b.sub(target, source), I64(1)), I64(_PAGE - 1))
    is_long = b.icmp_signed(">", nbytes, I64(_PAGE // 2))
    trails = b.and_(is_long, b.icmp_signed("<", lead, I64(_SLOW_LEADS)))
    with b.if_else(trails, likely=False) as (by_lines, by_libc):
        with by_lines:
            _copy_lines(b, target, source, nbytes, False)
        with by_libc:
            _copy(b, target, source, nbytes)


@primitive
def stream(b: Builder, target: Any, source: Any, nbytes: Any) -> None:
    """`copy`, with stores that bypass the cache and so need not read the target first."""
    _copy_lines(b, target, source, nbytes, True)


@primitive
def finish_streaming(b: Builder) -> None:
    """Order the stores of `stream`, which on x86 even a release does not."""
    if _is_x86(b):
        _call(b, "llvm.x86.sse.sfence")


def _float_mode(b: Builder) -> tuple[Any, Callable[[Any], Any]]:
    """The control register's value, and a function that sets it."""
    if not _is_x86(b):
        mode = _call(b, "llvm.aarch64.get.fpcr", result=I64)
        return mode, lambda value: _call(b, "llvm.aarch64.set.fpcr", value)
    place = b.alloca(I32)
    _call(b, "llvm.x86.sse.stmxcsr", place)

    def change(value: Any) -> None:
        b.store(b.trunc(b.xor(value, I64(_MXCSR_DEFAULT)), I32), place)
        _call(b, "llvm.x86.sse.ldmxcsr", place)

    controls = b.and_(b.zext(b.load(place), I64), I64(_MXCSR_CONTROLS))
    return b.xor(controls, I64(_MXCSR_DEFAULT)), change


@primitive
def swap_float_mode(b: Builder, wanted: Any) -> Any:
    """Set rounding and flush-to-zero, where 0 is IEEE's default. Returns the mode it found."""
    found, change = _float_mode(b)
    with b.if_then(b.icmp_signed("!=", found, wanted), likely=False):
        change(wanted)
    return found
