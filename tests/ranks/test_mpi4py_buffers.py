"""Buffer specifications drawn at random, against what mpi4py itself makes of them."""

import array
import random
import resource
import sys

import numpy as np
import psutil
import pytest

import mpicoll.mpi

pytestmark = pytest.mark.ranks(2, 3, 4)
ROOM = 24


@pytest.fixture(scope="module")
def MPI(world):
    from mpi4py import MPI

    return MPI


@pytest.fixture(scope="module")
def comms(world):
    plain = world.to_mpi4py()
    yield plain, (wrapped := mpicoll.mpi.wrap(plain).Dup())
    wrapped.Free()
    plain.Free()


class Speller:
    """Writes the same elements of an int32 array in one of mpi4py's many ways."""

    def __init__(self, MPI, seed):
        self.MPI, self.pick = MPI, random.Random(seed).choice

    def number(self, value):
        return self.pick([int, int, np.int32, np.int64])(value)

    def numbers(self, values):
        return self.pick([list, np.array, lambda each: [*map(self.number, each)]])(values)

    def buffer(self, x):
        """An object with the memory of `x`, and the datatypes that may come with it."""
        INT = self.MPI.INT
        typed = [x, x.reshape(1, -1), x.reshape(2 - len(x) % 2, -1).T, memoryview(x), x.view("<i")]
        if self.pick([True, True, False]):
            return self.pick(typed), self.pick([[], [INT], [self.MPI.Datatype(INT)], ["i"]])
        return self.pick([x.view("B"), x.view("f"), x.data.cast("B")]), [INT]

    def even(self, x, start, count, blocks=1):
        fields = self.pick([(), ("count",), ("pair",), ("both",)])
        if not fields and count:
            buffer, datatype = self.buffer(x[start : start + count * blocks])
            return self.pick([list, tuple])([buffer, *datatype]) if datatype else buffer
        count = self.number(count)
        if fields == ("count",):
            buffer, datatype = self.buffer(x[start:])
            return [buffer, count, *datatype]
        buffer, datatype = self.buffer(x)
        if fields == ("both",):
            return (buffer, count, self.number(start), *(datatype or [None]))
        return [buffer, (count, self.number(start)), *datatype]

    def uneven(self, x, start, counts):
        gap = self.pick([0, 0, 0, 1])
        starts = [start + sum(counts[:peer]) + gap * peer for peer in range(len(counts))]
        if not gap and self.pick([True, False]):
            buffer, datatype = self.buffer(x[start:])
            return [buffer, self.numbers(counts), *datatype]
        (buffer, datatype), pair = self.buffer(x), (self.numbers(counts), self.numbers(starts))
        return [buffer, *pair, *datatype] if datatype else [buffer, pair]


def draw_call(MPI, seed, rank, size, x, y):
    """The ranks draw the same call, and each spells it in its own way."""
    shared, spell = random.Random(seed), Speller(MPI, seed * size + rank)
    n, a, b, root = (shared.randrange(most) for most in (4, 3, 3, size))
    counts = [shared.randrange(4) for _ in range(size)]
    pairs = [(seed + rank + peer) % 4 for peer in range(size)]
    op, own = shared.choice([MPI.SUM, MPI.MAX, MPI.BXOR]), counts[rank]
    in_place = shared.random() < 0.3

    def alone(spec, is_allowed=True):
        return MPI.IN_PLACE if in_place and is_allowed else spec

    even, uneven, at_root = spell.even, spell.uneven, rank == root
    calls = {
        "Bcast": lambda: (even(x, a, n), spell.number(root)),
        "Allreduce": lambda: (alone(even(x, a, n)), even(y, b, n), op),
        "Scan": lambda: (alone(even(x, a, n)), even(y, b, n), op),
        "Reduce": lambda: (alone(even(x, a, n), at_root), even(y, b, n), op, root),
        "Reduce_scatter_block": lambda: (even(x, a, n, size), even(y, b, n), op),
        "Reduce_scatter": lambda: (even(x, a, sum(counts)), even(y, b, own), counts, op),
        "Allgather": lambda: (alone(even(x, a, n)), even(y, b, n, size)),
        "Gather": lambda: (alone(even(x, a, n), at_root), even(y, b, n, size), root),
        "Scatter": lambda: (even(x, a, n, size), alone(even(y, b, n), at_root), root),
        "Alltoall": lambda: (alone(even(x, a, n, size)), even(y, b, n, size)),
        "Allgatherv": lambda: (alone(even(x, a, own)), uneven(y, b, counts)),
        "Gatherv": lambda: (alone(even(x, a, own), at_root), uneven(y, b, counts), root),
        "Scatterv": lambda: (uneven(x, a, counts), alone(even(y, b, own), at_root), root),
        "Alltoallv": lambda: (alone(uneven(x, a, pairs)), uneven(y, b, pairs)),
    }
    name = shared.choice(list(calls))
    return name, calls[name]()


@pytest.mark.parametrize("is_blocking", [True, False], ids=["blocking", "nonblocking"])
def test_any_spelling_writes_what_mpi_writes(MPI, comms, is_blocking):
    rank, size = comms[0].rank, comms[0].size
    comms[1].Barrier()
    for seed in range(300):
        found = []
        for comm in comms:
            x = np.arange(ROOM * size, dtype="i") * 7 % 101 + 1000 * rank
            name, arguments = draw_call(MPI, seed, rank, size, x, y := -3 * x[::-1])
            if is_blocking or comm is comms[0]:
                getattr(comm, name)(*arguments)
            else:
                getattr(comm, f"I{name.lower()}")(*arguments).Wait()
            found.append([x.tolist(), y.tolist()])
        assert found[0] == found[1], (seed, name)


@pytest.mark.parametrize("unit", [1, 3001, 150_001])
@pytest.mark.parametrize("name", ["Alltoallv", "Allgatherv", "Gatherv", "Scatterv"])
def test_blocks_in_any_order_and_with_gaps(comms, name, unit):
    """In enough turns for each of a large call's methods to be tried."""
    rank, size = comms[0].rank, comms[0].size
    for turn in range(10):
        draw, root = np.random.default_rng([turn, rank]), turn % 2
        lengths = np.random.default_rng(turn).integers(0, 3, (size, size)) * unit
        lengths[0, 0] = 2 * unit
        if name != "Alltoallv":
            lengths = np.tile(lengths[0], (size, 1))
            lengths = lengths if name == "Scatterv" else lengths.T
        sent, got = lengths[rank], lengths[:, rank]
        starts, places = (draw.permutation(size) * (2 * unit + 1) + 1 for _ in range(2))
        if turn % 4 == 3:  # All get the same, which may add up to more than there is.
            starts = np.zeros(size, int)
        room, found = size * (2 * unit + 1) + 1, []
        for comm in comms:
            whole = np.arange(2 * room, dtype="f8") + (rank + turn) / 16
            x, y = whole[: 2 * unit if turn == 7 else room], whole[room:]
            source, target = [x, (sent, starts)], [y, (got, places)]
            if turn == 9:  # One array for both.
                source, target = [whole, (sent, starts)], [whole, (got, places + room)]
            if name == "Scatterv":
                comm.Scatterv(source, y[: got[root]], root)
            elif name == "Alltoallv":
                comm.Alltoallv(source, target)
            else:
                getattr(comm, name)(x[: sent[0]], target, *[root] * (name == "Gatherv"))
            found.append(whole)
        assert np.array_equal(*found), turn


def test_blocks_with_gaps_and_wrong_counts_write_nothing(comms):
    comm, size = comms[1], comms[1].size
    x, starts = np.arange(4.0 * size), np.arange(size)[::-1] * 4
    for _ in range(3):
        comm.Alltoallv([x, ([2] * size, starts)], [x.copy(), ([2] * size, starts)])
        counts = [1, 3, *[2] * (size - 2)] if comm.rank == 0 else [2] * size
        with pytest.raises(mpicoll.MismatchError):
            comm.Alltoallv([x, ([2] * size, starts)], [y := np.zeros_like(x), (counts, starts)])
        assert not y.any()


def test_a_rank_with_no_memory_to_join_its_blocks_takes_all_to_mpi(comms):
    comm, size, length = comms[1].Dup(), comms[1].size, 40 << 20
    x, limits = np.zeros(length, "u1"), resource.getrlimit(resource.RLIMIT_AS)
    everyone = [[length] * size, [0] * size]  # One block for all is longer than its array.
    for turn in range(3):
        x[:], y = turn + 1, np.empty(length, "u1")
        if turn == 2 and comm.rank == 0:
            used = psutil.Process().memory_info().vms
            resource.setrlimit(resource.RLIMIT_AS, (used + length * 3 // 2, limits[1]))
        try:
            comm.Scatterv([x, *everyone, "B"], y)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        assert y.min() == y.max() == turn + 1
    comm.Free()


def test_pythons_own_buffers_work_and_can_be_resized_afterwards(comms):
    comm = comms[1]
    for turn in range(3):
        values, text = array.array("d", [comm.rank, turn]), bytearray(comm.size)
        comm.Allreduce(values, total := array.array("d", [0, 0]))
        comm.Allgather(bytes([comm.rank + turn]), text)
        assert list(total) == [sum(range(comm.size)), turn * comm.size]
        assert list(text) == list(range(turn, turn + comm.size))
        total.append(0)
        text.clear()


def test_bad_buffers_raise_what_mpi4py_raises(MPI, comms):
    x, frozen = np.zeros(4 * comms[0].size), np.frombuffer(bytes(32))
    counts = [4] * comms[0].size
    for name, *arguments in [
        ("Allreduce", x[:4], frozen),
        ("Allreduce", x[::2], x[1::2]),
        ("Allreduce", x[:4], x[4:8].view("i8")),
        ("Allreduce", x[:4], x[4:8], "sum"),
        ("Allreduce", [x, -1], [x, -1]),
        ("Allreduce", [x, 1.0], [x, 1.0]),
        ("Allreduce", [x], [x, 1, 1, 1, 1]),
        ("Allreduce", [x, (1, 2, 3)], x),
        ("Allreduce", [x, (1, 10**6)], [x, (1, 10**30)]),
        ("Allreduce", x.astype(">f8"), x.astype(">f8")),
        ("Allreduce", x.astype(object), x.astype(object)),
        ("Allreduce", [x.view("B")[:7], MPI.DOUBLE], [x.view("B")[8:15], MPI.DOUBLE]),
        ("Bcast", x, "1"),
        ("Allgather", x[:1], x[1:]),
        ("Allgatherv", frozen, [x, counts[1:]]),
        ("Allgatherv", frozen, [x, [4.0, *counts[1:]]]),
        ("Allgatherv", frozen, [x, np.array(4.0)]),
        ("Reduce_scatter", x, np.zeros(4), 4),
        ("Bcast", [x, "no such type"]),
        ("Alltoallw", *[[x, 1, 8, [MPI.DOUBLE] * len(counts)]] * 2),
        ("Alltoallw", *[[x, counts, counts, MPI.BYTE]] * 2),
        ("Reduce_scatter", x, np.zeros(4), [3, *counts[1:]]),
    ]:
        with pytest.raises(Exception) as expected:
            getattr(comms[0], name)(*arguments)
        for _ in range(2):  # The first call of a name is read in Python.
            with pytest.raises(expected.type) as caught:
                getattr(comms[1], name)(*arguments)
            assert caught.value.args == expected.value.args
            comms[1].Allreduce(MPI.IN_PLACE, x)


def test_a_root_may_be_a_float_where_mpi4py_takes_one(MPI, comms):
    plain, comm = comms
    try:
        plain.bcast(None, 1.0)
    except TypeError:
        pytest.skip("this build of mpi4py refuses it")
    root = 1 if comm.rank == 1 else np.float64(1)
    for turn in range(3):
        comm.Bcast(x := np.array([comm.rank + turn]), root)
        comm.Igather(x * comm.rank, all_x := np.zeros(comm.size, int), root).Wait()
        assert all_x.tolist() == [(turn + 1) * peer * (comm.rank == 1) for peer in range(comm.size)]
    for name in ("bcast", "gather", "scatter", "reduce"):
        given = [comm.rank] * comm.size
        assert getattr(comm, name)(given, root=root) == getattr(plain, name)(given, root=root)


def test_no_argument_gains_or_loses_a_reference(MPI, comms):
    comm, size = comms[1], comms[1].size
    x, y, counts = np.zeros((size, 300)), np.zeros((size, 300)), [300] * size
    pair = MPI.DOUBLE.Create_contiguous(2).Commit()
    specs = [x, counts, MPI.DOUBLE], (y, np.array(counts)), [x, pair], [x, (counts, "?")]

    def references():
        for _ in range(5):
            comm.Alltoallv(*specs[:2])
            comm.Alltoallv([x, ([200] * size, counts)], [y, 200, 300, "d"])
            comm.Bcast(specs[2])
            comm.Iallreduce(x, y).Wait()
            with pytest.raises((TypeError, ValueError)):
                comm.Alltoallv(specs[3], specs[1])
        return list(map(sys.getrefcount, (x, y, counts, counts[0], pair, *specs)))

    assert references() == references()
    pair.Free()
