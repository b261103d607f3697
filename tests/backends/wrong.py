"""Backends that give wrong results. Each differs from the example plug-in in one way."""

import numpy as np
from mpicoll_direct import Direct, parts

from mpicoll.backend import Support

WRONG = {}
"""For each name, the call that is wrong, and patterns for the case and fault that show it."""


class Narrow(Direct):
    """Supports one call only, so that the whole default suite passes over it quickly."""

    call = "allreduce"

    def supports(self, collective, dtype, reduction):
        if collective.name != self.call:
            return Support(None, f"it only has {self.call}")
        return super().supports(collective, dtype, reduction)

    def allreduce(self, call, x, out):
        self.reduce(call, x, out)


def wrong(case="", fault="elements are wrong", call="allreduce"):
    def register(backend):
        backend.call = call
        WRONG[backend.__name__] = call, case, fault
        return backend

    return register


def stretched(array, before=0, after=0):
    """A flat `array`, with elements of the memory around it."""
    from_start = np.lib.stride_tricks.as_strided(array, (before + 1,), (-array.itemsize,))[-1:]
    length = before + len(array) + after
    return np.lib.stride_tricks.as_strided(from_start, (length,), (array.itemsize,))


@wrong(call="allgather")
class SwappedRanks(Narrow):
    def allgather(self, call, x, out):
        self.exchange(parts(x, call.sends), parts(out, call.receives[::-1]))


@wrong()
class DroppedTail(Narrow):
    def reduce(self, call, x, out):
        super().reduce(call, x, whole := np.empty_like(out))
        out[: len(out) // 8 * 8] = whole[: len(out) // 8 * 8]


@wrong(case=r"/\d{6,}", call="broadcast")
class DroppedLastChunk(Narrow):
    def broadcast(self, call, x, out):
        self.move(call, x, whole := np.empty_like(out))
        chunk = (1 << 20) // out.itemsize
        kept = len(out) // chunk * chunk or len(out)
        out[:kept] = whole[:kept]


@wrong(case="/float16/sum")
class HalfAccumulation(Narrow):
    def combine(self, left, right, op):
        return super().combine(left, right, op).astype(self.dtype)

    def fold(self, level, op):
        self.dtype = level[0].dtype
        return super().fold(level, op)


@wrong(case="/float16/sum")
class HalfAccumulationInAnyOrder(HalfAccumulation):
    exact_order = False


@wrong(case="/bfloat16/")
class TruncatedBfloat16(Narrow):
    def fold(self, level, op):
        total = super().fold(level, op)
        if level[0].dtype.name == "bfloat16":
            total.view(np.uint32)[:] &= 0xFFFF0000
        return total


@wrong(case="/max/", fault="expected nan")
class LostNan(Narrow):
    exact_order = False

    def combine(self, left, right, op):
        result = super().combine(left, right, op)
        return np.where(np.isnan(result), np.fmax(left, right), result) if op == "max" else result


@wrong(case="/min/", fault=r"found 0\.0 .*expected -0\.0")
class UnorderedZeros(Narrow):
    def combine(self, left, right, op):
        result = super().combine(left, right, op)
        return np.where(left == right, left, result) if op == "min" else result


@wrong(case="/uint8/max")
class SignedCompare(Narrow):
    def combine(self, left, right, op):
        kind = f"i{left.itemsize}" if left.dtype.kind == "u" else left.dtype
        return super().combine(left.view(kind), right.view(kind), op).view(left.dtype)


@wrong(case="/int8/sum")
class Saturation(Narrow):
    def combine(self, left, right, op):
        if left.dtype == np.int8 and op == "sum":
            return np.clip(left.astype(int) + right, -128, 127).astype(np.int8)
        return super().combine(left, right, op)


@wrong(case="/int64/max")
class IntegersAsDoubles(Narrow):
    def combine(self, left, right, op):
        if left.dtype == np.int64 and op == "max":
            return np.maximum(left.astype(float), right).astype(np.int64)
        return super().combine(left, right, op)


@wrong(case="/float32/sum", fault=r"found -?0\.0")
class FlushedSubnormals(Narrow):
    exact_order = False

    def fold(self, level, op):
        total = super().fold(level, op)
        if level[0].dtype == np.float32:
            total[abs(total) < np.finfo(np.float32).tiny] = 0
        return total


@wrong(case="float(16|32)/sum")
class OtherOrder(Narrow):
    def fold(self, level, op):
        return super().fold(level[::-1], op)


@wrong(case="/float64/sum")
class DoublesAsSingles(Narrow):
    exact_order = False

    def fold(self, level, op):
        total = super().fold(level, op)
        if total.dtype == np.float64:
            ordinary = (abs(total) > 1e-30) & (abs(total) < 1e30)
            total[ordinary] = total[ordinary].astype(np.float32)
        return total


@wrong(fault="differ from those of the ring's first rank")
class OwnOrderOnEachRank(Narrow):
    exact_order = False

    def fold(self, level, op):
        return super().fold(level[self.group.rank :] + level[: self.group.rank], op)


@wrong(case="/avg/")
class AvgIsSum(Narrow):
    exact_order = False

    def fold(self, level, op):
        return super().fold(level, "sum" if op == "avg" else op)


@wrong()
class MissingStreamWait(Narrow):
    """Returns while its last copy is still queued."""

    queued = ()

    def reduce(self, call, x, out):
        for place, result in self.queued:
            place[:] = result
        super().reduce(call, x, result := np.empty_like(out))
        self.queued = [(out, result)]


@wrong(fault="guard bytes around out were overwritten, first 531 ")
class Overrun(Narrow):
    def reduce(self, call, x, out):
        super().reduce(call, x, out)
        stretched(out, after=1)[-1] = 0


@wrong(fault="guard bytes around out were overwritten, first -1 ")
class Underrun(Narrow):
    def reduce(self, call, x, out):
        super().reduce(call, x, out)
        stretched(out, before=1)[0] = 0


@wrong(fault="of the input changed")
class ChangedInput(Narrow):
    def reduce(self, call, x, out):
        super().reduce(call, x, out)
        x[:] = out


@wrong(case="root=", call="broadcast")
class OnlyRootZeroWorks(Narrow):
    def broadcast(self, call, x, out):
        self.move(call, x, out)
        if call.root:
            out[:] = 0


@wrong(case="out=in-place", call="alltoall")
class UnsafeInPlace(Narrow):
    in_place = True

    def alltoall(self, call, x, out):
        rank, size = self.group.rank, self.group.size
        for step in range(size):
            to, source = (rank + step) % size, (rank - step) % size
            block = np.empty_like(out[call.receives[source]])
            self.group.transfer([(to, x[call.sends[to]])], [(source, block)])
            out[call.receives[source]] = block


@wrong(case="ring=reversed", call="allgather")
class WorldRanks(Narrow):
    def allgather(self, call, x, out):
        from mpi4py import MPI

        ranks = self.group.allgather_object(MPI.COMM_WORLD.rank)
        places = [call.receives[sorted(ranks).index(rank)] for rank in ranks]
        self.exchange(parts(x, call.sends), parts(out, places))


@wrong(case="mode=repeated", fault="in call [34]")
class StaleReplay(Narrow):
    """Answers from memory once a call has come often enough in a row, with other values."""

    signature, streak, given, last = None, 0, None, None

    def reduce(self, call, x, out):
        is_new = x.tobytes() != self.given
        self.streak = self.streak + is_new if call.signature == self.signature else 1
        self.signature, self.given = call.signature, x.tobytes()
        super().reduce(call, x, out)
        if self.streak > 3:
            out[:] = self.last
        self.last = out.copy()


@wrong(case="/0|x0", fault="ZeroDivisionError.*wrong.py", call="alltoallv")
class DividesByItsCount(Narrow):
    def alltoallv(self, call, x, out):
        self.move(call, x, out)
        self.rate = 1 / call.block


@wrong(case="float", fault="FloatingPointError")
class ObeysErrstate(Narrow):
    def reduce(self, call, x, out):
        inbox = [np.empty_like(out) for _ in range(self.group.size)]
        self.exchange(parts(x, call.sends), inbox)
        out[:] = self.fold(inbox, call.reduction)
