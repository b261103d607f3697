"""A call that resembles one which a backend has learnt must not be taken for it."""

import numpy as np
import pytest

import mpicoll
from mpicoll.collectives import COLLECTIVES
from mpicoll.conformance.layouts import LAYOUTS, laid_out
from mpicoll.dtypes import BFLOAT16
from tests.ranks.checks import EVEN, REDUCING, REPEATS, assert_same, everyone, expected

each_even = pytest.mark.parametrize("name", EVEN)
two_ranks = pytest.mark.mpi(min_size=2)


class Subclass(np.ndarray):
    pass


class Caller:
    """Makes one call over and over, each time with fresh values."""

    def __init__(self, comm, name):
        self.comm, self.name, self.seed = comm, name, 0
        self.shape = (2 * comm.size, 2 * comm.size)

    def __call__(self, dtype="f4", shape=None, x=None, out=None, new=False, **options):
        """`x` and `out` turn a plain array into the argument."""
        self.seed += 1
        inputs = everyone(self.comm, shape or self.shape, dtype, self.seed)
        result = expected(self.comm, self.name, inputs, **options)
        source = (x or np.copy)(inputs[self.comm.rank])
        target = None if new or result is None else (out or np.copy)(np.zeros_like(result))
        found = getattr(self.comm, self.name)(source, out=target, **options)
        assert_same(found, result, f"call {self.seed}")
        assert_same(source, inputs[self.comm.rank], "the input")
        assert target is None or found is target
        return found

    def learn(self, **how):
        for _ in REPEATS:
            self(**how)

    def alternate(self, variants):
        self.learn()
        for _ in range(3):
            for variant in variants:
                self(**variant)
            self()


@each_even
def test_other_dtypes_of_the_same_width(comm, name):
    dtypes = ["i4", "u4", "f2", BFLOAT16, "i2", "u1", bool, "c8", "f8"]
    if name not in REDUCING:
        dtypes += ["M8[s]", "M8[ms]", "S4", "U1", "i2,i2", "u1,u1,i2"]
    Caller(comm, name).alternate([{"dtype": dtype, "new": True} for dtype in dtypes])


@each_even
def test_other_shapes_of_the_same_size(comm, name):
    n = comm.size
    shapes = [(4 * n * n,), (n, 4 * n), (4 * n, n), (2 * n, 2 * n, 1), (2 * n, 2, n)]
    Caller(comm, name).alternate([{"shape": s, "new": new} for s in shapes for new in (0, 1)])


@each_even
@pytest.mark.parametrize("where", ["all ranks", "the last rank"])
def test_other_layouts_and_subclasses(comm, name, where):
    changes = [lambda a, layout=layout: laid_out(a, layout) for layout in LAYOUTS[1:]]
    changes.insert(0, lambda a: a.copy().view(Subclass))
    if where == "the last rank" and comm.rank != comm.size - 1:
        changes = [np.copy] * len(changes)
    Caller(comm, name).alternate([{"x": c} for c in changes] + [{"out": c} for c in changes[:-1]])


@each_even
def test_other_options(comm, name):
    collective, variants = COLLECTIVES[name], [{"new": True}]
    if collective.reduces:
        variants += [{"op": op} for op in ("prod", "max", "min", "avg")]
    if collective.rooted:
        variants += [{"root": root} for root in [*range(comm.size), np.int64(comm.size - 1)]]
    if collective.takes_axis:
        variants += [{"axis": axis} for axis in (1, -1, -2)]
    Caller(comm, name).alternate(variants)


@pytest.mark.parametrize("name", [name for name in EVEN if COLLECTIVES[name].takes_axis])
def test_learnt_calls_along_a_later_axis(comm, name):
    call, n = Caller(comm, name), comm.size

    def strided(array):
        return laid_out(array, "strided")

    def odd_on_rank_0(array):
        return laid_out(array, "contiguous" if comm.rank else "swapped")

    for shape, axis in [((3, 2 * n), 1), ((2, 3, n, 5), -2), ((40, 500 * n), 1), ((5000, n), 1)]:
        for how in [{}, {"new": True}, {"x": strided, "out": strided}, {"x": odd_on_rank_0}]:
            call.learn(shape=shape, axis=axis, **how)


def test_other_collectives_on_the_same_arrays(comm):
    callers = [Caller(comm, name) for name in EVEN]
    for _ in REPEATS:
        for call in callers:
            call()
            comm.barrier()


@each_even
def test_new_results_are_arrays_of_their_own(comm, name):
    call = Caller(comm, name)
    kept = [(found := call(new=True), found is None or found.copy()) for _ in range(6)]
    for found, copy in kept:
        if found is not None:
            assert type(found) is np.ndarray and found.flags.writeable and found.flags.c_contiguous
            assert_same(found, copy)


@pytest.mark.parametrize("length", [8, 50_000])
def test_out_at_any_distance_from_x(comm, length):
    storage = np.empty(3 * length, np.float32)
    x = storage[length : 2 * length]
    for seed, shift in enumerate([length] * 4 + [0, 1, -1, 0, length - 1, 0, 1 - length, -length]):
        inputs = everyone(comm, (length,), seed=seed)
        x[:] = inputs[comm.rank]
        out = storage[length + shift :][:length]
        assert_same(comm.allreduce(x, out=out), expected(comm, "allreduce", inputs), shift)
    x[:] = inputs[comm.rank]
    assert_same(comm.allreduce(x, out=x[::-1]), expected(comm, "allreduce", inputs))


def test_an_array_whose_dtype_or_shape_is_changed_in_place(comm):
    x = np.empty(12, np.float32)
    for seed, (dtype, shape) in enumerate([("f4", (12,))] * 4 + [("i4", (12,)), ("i4", (3, 4))]):
        x.__setstate__(np.empty(shape, dtype).__reduce__()[2])
        x[...] = (inputs := everyone(comm, shape, dtype, seed))[comm.rank]
        assert_same(comm.allreduce(x), expected(comm, "allreduce", inputs))


def read_only(array):
    array.flags.writeable = False
    return array


@each_even
@pytest.mark.parametrize(
    ("spoil", "kind"),
    [
        (read_only, ValueError),
        (lambda out: out.view(np.int32), TypeError),
        (lambda out: out.reshape(-1), ValueError),
        (lambda out: out[:-1], ValueError),
        (np.ma.masked_array, TypeError),
    ],
    ids=["read-only", "dtype", "shape", "short", "masked"],
)
def test_a_bad_out_on_rank_0_is_still_refused(comm, name, spoil, kind):
    call, outs = Caller(comm, name), []
    call.learn()

    def make(out):
        outs.append(out.copy())
        return spoil(outs[0]) if comm.rank == 0 else outs[0]

    with pytest.raises(kind if comm.rank == 0 else mpicoll.PeerError, match="out"):
        call(out=make)
    assert not any(out.any() for out in outs)
    call()


@two_ranks
@each_even
def test_two_learnt_calls_still_do_not_match(comm, name):
    call = Caller(comm, name)
    for other in ({"dtype": "i4"}, {"shape": (comm.size, 4 * comm.size)}):
        call.learn(**other)
        call.learn()
        for odd_rank in (0, comm.size - 1):
            with pytest.raises(mpicoll.MismatchError):
                call(**(other if comm.rank == odd_rank else {}))
            call()


@pytest.mark.parametrize("name", ["broadcast", "scatter", "scatterv"])
def test_a_change_that_only_the_root_knows_of(comm, name):
    n, root = comm.size, comm.size - 1
    kinds = [((n, 6), "f4"), ((2 * n, 3), "f4"), ((n, 6), "i4"), ((n, 9000), "f4"), ((0,), "u1")]
    order = [0, 0, 0, 0, 1, 0, 2, 2, 2, 2, 0, 3, 3, 3, 3, 0, 4, 4, 4, 4, 1, 2, 3, 4, 0]
    for seed, kind in enumerate(order):
        inputs = everyone(comm, *kinds[kind], seed)
        found = getattr(comm, name)(inputs[root] if comm.rank == root else None, root=root)
        assert_same(found, expected(comm, name, inputs, root=root), f"call {seed}")


def test_a_scalar_from_the_root_after_0d_arrays(comm):
    for x in [np.array(1.5)] * 4 + [2.5] * 4 + [np.float64(3.5), np.array(4.5), 5.5]:
        found = comm.broadcast(x if comm.rank == 0 else None)
        assert (type(found), found) == (type(x), x)


@pytest.mark.parametrize("name", ["allgatherv", "gatherv"])
def test_one_rank_changes_its_row_count(comm, name):
    for seed, last in enumerate([2, 2, 2, 2, 3, 2, 0, 0, 0, 0, 9000, 9000, 9000, 9000, 2, 0]):
        inputs = everyone(comm, (2, 3), seed=seed)
        inputs[-1] = everyone(comm, (last, 3), seed=seed)[-1]
        assert_same(getattr(comm, name)(inputs[comm.rank]), expected(comm, name, inputs), seed)


@pytest.mark.parametrize("name", ["alltoallv", "scatterv"])
def test_one_rank_changes_its_counts_but_not_their_sum(comm, name):
    n = comm.size
    mine = [0] * n  # one list, changed in place
    for seed, shift in enumerate([0, 0, 0, 0, 1, 0, 1, 1, 1, 1, 0, 2, 0]):
        counts = [np.roll(np.arange(n), shift if rank == 0 else rank).tolist() for rank in range(n)]
        inputs = everyone(comm, (sum(range(n)), 3), seed=seed)
        mine[:] = counts[comm.rank]
        if name == "alltoallv":
            found = comm.alltoallv(inputs[comm.rank], mine)
        else:
            found = comm.scatterv(inputs[0], mine) if comm.rank == 0 else comm.scatterv()
            counts = counts[0]
        assert_same(found, expected(comm, name, inputs, counts=counts), seed)


def test_messages_that_look_alike(comm):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    plain = ((4, 4), "f4", "contiguous")
    variants = [((4, 4), "i4", "contiguous"), ((16,), "f4", "contiguous"), ((2, 8), "f4", "offset")]
    variants += [((4, 4), "f4", layout) for layout in LAYOUTS]
    for seed, (shape, dtype, layout) in enumerate([plain] * 4 + [*variants, plain] * 3):
        inputs = everyone(comm, shape, dtype, seed)
        x = laid_out(inputs[comm.rank], layout)
        comm.send(x, after)
        assert_same(comm.recv(before), inputs[before], seed)
        out = laid_out(np.zeros(shape, dtype), "offset" if layout == "read-only" else layout)
        assert_same(comm.sendrecv(x, after, before, out=out), inputs[before], seed)


def test_more_kinds_of_call_than_a_ring_remembers(comm):
    ranks = comm.size * (comm.size - 1) // 2
    for length in range(1, 1100):
        x = np.arange(length, dtype=np.int32)
        for repeat in range(3 if length % 8 == 0 or comm.backend == "shm" else 1):
            found = comm.allreduce(x + repeat + comm.rank)
            assert (found == (x + repeat) * comm.size + ranks).all()
