"""An example backend: each rank sends its data straight to every rank that needs it."""

import numpy as np

from mpicoll.backend import Backend, Support

PIECE = 1 << 30  # One transfer must be under 2 GiB.
UFUNCS = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


class Direct(Backend):
    """Runs every collective, except reductions of bool and complex numbers."""

    def supports(self, collective, dtype, reduction):
        """Whatever is declined here goes to mpicoll's own backends."""
        if reduction and dtype.kind in "bc":
            return Support(None, "it reduces only integers and real numbers")
        if reduction and is_half(dtype):
            return Support("widened", "it reduces half types in float32")
        return super().supports(collective, dtype, reduction)

    def move(self, call, x, out):
        """The call's slices say what goes where, so one method serves all that only move data."""
        self.exchange(parts(x, call.sends), parts(out, call.receives))

    def reduce(self, call, x, out):
        """Fetch every rank's share of this rank's result, and fold them."""
        inbox = [] if out is None else [np.empty_like(out) for _ in range(self.group.size)]
        self.exchange(parts(x, call.sends), inbox)
        if out is not None:
            with np.errstate(all="ignore"):
                out[:] = self.fold(inbox, call.reduction)

    allreduce = reduce_scatter = reduce
    broadcast = allgather = gather = scatter = alltoall = move
    allgatherv = gatherv = scatterv = alltoallv = move

    def exchange(self, sends, receives):
        """Send `sends[r]` to rank r, and fill `receives[r]` from it."""
        self.group.transfer(pieces(sends), pieces(receives))

    def fold(self, level, op):
        """Reduce one array from each rank in the contract's order: neighbours, round by round."""
        level = [x.astype(np.float32) if is_half(x.dtype) else x for x in level]
        while len(level) > 1:
            pairs = zip(level[::2], level[1::2], strict=False)
            level = [self.combine(*pair, op) for pair in pairs] + level[len(level) // 2 * 2 :]
        return level[0] / self.group.size if op == "avg" else level[0]

    def combine(self, left, right, op):
        """One step. NumPy takes -0 and +0 as equal, while the contract puts -0 below."""
        result = UFUNCS[op](left, right)
        if op in ("max", "min") and left.dtype.kind == "f":
            take_left = np.signbit(left) == (op == "min")
            return np.where(left == right, np.where(take_left, left, right), result)
        return result


def is_half(dtype):
    return dtype.name in ("float16", "bfloat16")


def parts(array, slices):
    return [] if array is None else [array[each] for each in slices]


def pieces(arrays):
    for peer, array in enumerate(arrays):
        data = array.view(np.uint8)
        yield from ((peer, data[start : start + PIECE]) for start in range(0, len(data), PIECE))
