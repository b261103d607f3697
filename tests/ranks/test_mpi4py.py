"""Wrapped mpi4py communicators give what plain ones do, with mpicoll's bits and checks."""

import operator
from contextlib import contextmanager
from functools import partial
from itertools import product

import numpy as np
import pytest

import mpicoll
import mpicoll.mpi
from mpicoll.conformance import inputs, oracle
from tests.ranks.mpi4py_forms import forms

pytestmark = pytest.mark.ranks(2, 3, 4)


@pytest.fixture(scope="module")
def MPI(world):
    from mpi4py import MPI

    return MPI


@pytest.fixture(scope="module")
def plain(MPI):
    return MPI.COMM_WORLD


@pytest.fixture(scope="module")
def wrapped(plain):
    comm = mpicoll.mpi.wrap(plain).Dup()
    comm.Barrier()
    yield comm
    comm.Free()


@pytest.fixture
def left(MPI, monkeypatch):
    """The names of the calls that go to MPI."""
    from mpicoll.mpi.methods import METHODS
    from mpicoll.mpi.route import Route

    def leave(route, method, *rest):
        names.append(method.name)
        return real(route, method, *rest)

    def noting(name, on_mpi):
        return lambda *arguments: names.append(name) or on_mpi(*arguments)

    names, real = [], Route.leave
    monkeypatch.setattr(Route, "leave", leave)
    for name, method in METHODS.items():
        if "on_mpi" in (scope := method.__globals__) and name.lower() != "barrier":
            monkeypatch.setitem(scope, "on_mpi", noting(name, scope["on_mpi"]))
    return names


@contextmanager
def committed(datatype):
    yield datatype.Commit()
    datatype.Free()


def call(comm, name, is_blocking, *arguments):
    if is_blocking:
        assert getattr(comm, name)(*arguments) is None
    else:
        getattr(comm, f"I{name.lower()}")(*arguments).Wait()


@pytest.mark.parametrize("is_blocking", [True, False], ids=["blocking", "nonblocking"])
def test_every_form_writes_what_mpi_writes(MPI, plain, wrapped, left, is_blocking):
    rank, size = plain.rank, plain.size
    for name, variants in forms(MPI, rank, size).items():
        for number, make in enumerate(variants):
            found = []
            for comm in (plain, wrapped, wrapped):
                x = np.arange(64 * size, dtype="i") * 7 % 101 + 1000 * rank
                y = np.full_like(x, -1)
                call(comm, name, is_blocking or comm is plain, *make(x, y))
                found.append([x.tolist(), y.tolist()])
            assert found[0] == found[1] == found[2], (name, number)
    assert left == []


def test_in_place_reduce_scatter_leaves_its_block_first(MPI, wrapped):
    rank, size = wrapped.rank, wrapped.size
    total = np.arange(3.0 * size) * size + sum(range(size))
    for run in (
        wrapped.Reduce_scatter_block,
        partial(wrapped.Reduce_scatter, recvcounts=[3] * size),
    ):
        run(MPI.IN_PLACE, x := np.arange(3.0 * size) + rank)
        assert x[:3].tolist() == total[3 * rank : 3 * rank + 3].tolist()


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
def test_float_reductions_have_the_oracles_bits(MPI, wrapped, dtype):
    everyone = [inputs.values((5000,), dtype, rank) for rank in range(wrapped.size)]
    x, expected = everyone[wrapped.rank], oracle.reduced(everyone).tobytes()
    for is_blocking in (True, False):
        for form in (lambda a: a, lambda a: [a, len(a), MPI.Datatype.fromcode(dtype)]):
            call(wrapped, "Allreduce", is_blocking, form(x), form(out := np.empty_like(x)))
            assert out.tobytes() == expected


def test_tensors_are_taken_as_mpi4py_takes_them(plain, wrapped, left):
    torch = pytest.importorskip("torch")
    expected, first = torch.arange(6.0) * wrapped.size + sum(range(wrapped.size)), torch.ones(1)
    with torch.device("meta" if wrapped.rank else "cpu"):
        (fresh := wrapped.Dup()).Bcast(first)
    fresh.Free()
    for out in (torch.zeros(2, 3), torch.zeros(9)[3:], torch.zeros(2, 3).T, torch.zeros(6)):
        wrapped.Allreduce(torch.arange(6.0) + wrapped.rank, out)
        assert out.as_strided((6,), (1,)).tolist() == expected.tolist()
    assert len(out.resize_(100)) == 100 and left == []
    for bad in (torch.zeros(6, requires_grad=True), torch.zeros(12)[::2]):
        with pytest.raises(BufferError) as refusal:
            plain.Bcast(bad)
        with pytest.raises(BufferError) as caught:
            wrapped.Bcast(bad)
        assert caught.value.args == refusal.value.args


@pytest.mark.parametrize("is_blocking", [True, False], ids=["blocking", "nonblocking"])
def test_a_derived_datatype_on_one_rank_goes_to_mpi(MPI, wrapped, left, is_blocking):
    with committed(MPI.DOUBLE.Create_vector(4, 1, 3)) as column:
        for turn in range(3):
            table, out = np.arange(12.0) + turn, np.zeros(4)
            call(wrapped, "Bcast", is_blocking, out if wrapped.rank else [table, 1, column], 0)
            assert not wrapped.rank or out.tolist() == table[::3].tolist()
    for turn in range(3):
        call(wrapped, "Bcast", is_blocking, out := np.arange(4.0) + turn + wrapped.rank, 1)
        assert out.tolist() == (np.arange(4.0) + turn + 1).tolist()
    assert left == ["Bcast"] * 3


def test_a_loop_left_to_mpi_is_settled_once_and_votes_end(MPI, plain, monkeypatch):
    from mpicoll.mpi import route, voting

    settled, settle = [], route.settle
    monkeypatch.setattr(route, "settle", lambda *each: settled.append(1) or settle(*each))
    monkeypatch.setattr(voting, "_VOTES_AFTER_DOUBT", 3)
    comm = mpicoll.mpi.wrap(plain).Dup()
    for _ in range(5):
        x = np.arange(4.0) + comm.rank
        comm.Bcast([x, MPI.BYTE] if comm.rank else x)
        assert x.tolist() == [0, 1, 2, 3]
    poll = route.routes[comm.handle]._blocking
    assert (settled, poll.doubts) == ([1], {"Bcast": 3})
    for turn in range(5):
        comm.Bcast(x := np.arange(4.0) + comm.rank + turn)
        assert x.tolist() == (np.arange(4.0) + turn).tolist()
    assert (settled, poll.doubts) == ([1], {})
    comm.Free()


def test_what_mpi_allows_ranks_to_differ_in(MPI, wrapped):
    rank, size = wrapped.rank, wrapped.size
    out = np.zeros(size - 1, "i")
    wrapped.Gatherv(np.array([rank], "i") if rank else np.array([]), [out, [0] + [1] * (size - 1)])
    assert rank or out.tolist() == list(range(1, size))
    pairs = np.arange(6, dtype="i") + rank
    wrapped.Bcast([pairs, 3, MPI.TWOINT] if rank else pairs)
    assert pairs.tolist() == list(range(6))
    wrapped.Bcast([np.empty(0, "B" if rank else object), MPI.BYTE])


def test_operators_that_mpicoll_lacks_still_work(MPI, plain, wrapped):
    def add(left, right, datatype):
        np.frombuffer(right, "i")[:] += np.frombuffer(left, "i")

    own = MPI.Op.Create(add)
    x = np.array([plain.rank % 2, 7, plain.rank, 0], "i")
    for op, datatype in ((own, MPI.INT), (MPI.LAND, MPI.INT), (MPI.MINLOC, MPI.TWOINT)):
        plain.Allreduce([x, datatype], [expected := np.zeros_like(x), datatype], op)
        for is_blocking in (True, False):
            out = np.zeros_like(x)
            call(wrapped, "Allreduce", is_blocking, [x, datatype], [out, datatype], op)
            assert out.tolist() == expected.tolist()
    own.Free()


def test_ranks_that_differ_get_a_mismatch_and_can_go_on(MPI, wrapped):
    c, size, odd = wrapped, wrapped.size, wrapped.rank == 1
    x, out = np.ones(4 * size), np.zeros(4 * size)
    with committed(MPI.DOUBLE.Create_contiguous(2)) as pair:
        for text, wrong in [
            ("Barrier", lambda: c.Barrier() if odd else c.Allreduce(x, out)),
            ("sends 3 float64", lambda: c.Allreduce(x[odd:4], out[odd:4])),
            ("int64", lambda: c.Bcast(out.view("i8" if odd else "f8"))),
            ("op=MAX", lambda: c.Allreduce(x, out, MPI.MAX if odd else MPI.SUM)),
            ("op=LOR", lambda: c.Allreduce(x, out, MPI.LOR if odd else MPI.SUM)),
            ("root=1", lambda: c.Reduce(x, out, root=int(odd))),
            ("root=1", lambda: c.Bcast([out, pair], int(odd))),
            ("op=MIN", lambda: c.Allreduce([x, pair], [out, pair], MPI.MIN if odd else MPI.SUM)),
            ("sends 3 float64", lambda: c.Gather(x[:3], out)),
            ("sends 5 float64", lambda: c.Allgatherv(x[: 4 + odd], [out, [4] * size])),
            ("receives 3 float64", lambda: c.Scatter(x, out[odd:4])),
            ("uint8", lambda: c.Bcast([out, 8 + odd, MPI.BYTE])),
            ("Alltoall", lambda: c.Alltoall(x, [out, pair]) if odd else c.Bcast([out, pair])),
            ("allgather", lambda: c.allgather(1) if odd else c.allreduce(1)),
            ("scan", lambda: c.scan(1) if odd else c.allreduce(1)),
            ("op=MIN", lambda: c.allreduce(1, MPI.MIN if odd else MPI.SUM)),
            ("root=1", lambda: c.bcast(1, int(odd))),
            ("sends 3 float64", lambda: c.Iallreduce(x[odd:4], out[odd:4]).Wait()),
        ]:
            with pytest.raises(mpicoll.MismatchError, match=text):
                wrong()
            assert not out.any()
    assert c.allreduce(c.rank) == sum(range(size))


@pytest.mark.parametrize("is_blocking", [True, False], ids=["blocking", "nonblocking"])
@pytest.mark.parametrize("name", ["Allgatherv", "Gatherv", "Alltoallv"])
def test_counts_with_the_right_total_and_wrong_parts_are_found(
    wrapped, monkeypatch, name, is_blocking
):
    monkeypatch.setattr("mpicoll.mpi.voting._VOTES_AFTER_DOUBT", 1)
    size, right = wrapped.size, [1] * wrapped.size
    x, counts = np.ones(size if name == "Alltoallv" else 1), [2, 0, *right[2:]]
    for starts in (None, None, range(2 * size, 0, -2)):
        out = np.zeros(3 * size)
        with pytest.raises(mpicoll.MismatchError, match=r"receives \[2, 0"):
            call(wrapped, name, is_blocking, x, [out, (right if wrapped.rank else counts, starts)])
        assert not out.any()
        for _ in range(3):  # Until compiled code runs it.
            call(wrapped, name, is_blocking, x, [out, (right, starts)])


def test_bad_arguments_raise_mpi4pys_error_and_the_call_can_be_repeated(MPI, wrapped):
    x, out = np.arange(4.0), np.zeros(4)
    if wrapped.rank == 0:
        for datatype in ([], [MPI.DOUBLE]):
            with pytest.raises(ValueError, match="mismatch in send count"):
                wrapped.Allreduce([x, 3, *datatype], [out, 4, *datatype])
        with pytest.raises(TypeError, match="expecting buffer"):
            wrapped.Bcast(3.0)
        with pytest.raises(ValueError, match="expecting"):
            wrapped.scatter([0] * (wrapped.size + 1))
        with pytest.raises(MPI.Exception):
            wrapped.bcast(1, root=wrapped.size)
    wrapped.Allreduce(x, out)
    assert out.tolist() == (x * wrapped.size).tolist()


def test_object_calls_mean_what_mpi4pys_do(MPI, plain, wrapped):
    rank, size = plain.rank, plain.size
    nest = lambda left, right: (left, right)  # noqa: E731
    cases = [
        lambda c: c.bcast({"from": rank}, size - 1),
        lambda c: c.gather([rank] * rank, size - 1),
        lambda c: c.allgather("x" * rank),
        lambda c: c.scatter(str(peer) for peer in range(size)),
        lambda c: c.scatter(None),
        lambda c: c.alltoall([(rank, peer) for peer in range(size)]),
        lambda c: c.allreduce([rank]),
        lambda c: c.allreduce((rank % 2, rank), op=MPI.MAXLOC),
        lambda c: c.allreduce([rank] * (100_000 if rank else 1), operator.iadd),
        lambda c: c.allreduce(np.full(100_000, 0.1 * rank)).tolist(),
        lambda c: c.allreduce(rank, nest),
        lambda c: c.reduce(rank, nest, size - 1),
        lambda c: c.scan(rank, nest),
        lambda c: c.exscan(rank, nest),
        lambda c: c.allgather(bytes([rank]) * 20_000),
        lambda c: c.scatter([bytes([peer]) * 20_000 for peer in range(size)], size - 1),
        lambda c: c.barrier(),
    ]
    assert [case(wrapped) for case in cases] == [case(plain) for case in cases]
    assert wrapped.bcast(own := [1]) is not own


def test_numbers_keep_their_types_in_lower_case_reductions(plain, wrapped):
    kinds = [bool, int, float, complex, *(np.dtype(code).type for code in "?bhilqBHILQefdgFD")]
    shown = lambda *pair: str([(type(each), each) for each in pair])  # noqa: E731
    numbers = [kind(plain.rank + turn) for turn, kind in enumerate(kinds)]
    for turn, number in enumerate([*numbers, -0.0, 10**400 * plain.rank, np.array(1.5)]):
        for own in (number, numbers[(turn + plain.rank) % len(numbers)]):
            assert wrapped.allreduce(own, shown) == plain.allreduce(own, shown)


def test_object_calls_use_mpi4pys_pickler(MPI, wrapped):
    MPI.pickle.__init__(lambda obj: obj.encode(), lambda data: bytes(data).upper())
    try:
        found = wrapped.allgather(f"r{wrapped.rank}")
    finally:
        MPI.pickle.__init__()
    assert found == [b"R%d" % rank for rank in range(wrapped.size)]


def test_nonblocking_calls_wait_for_no_rank_and_mix_with_mpis_requests(MPI, plain, left):
    comm = mpicoll.mpi.wrap(plain).Dup()
    rank, size = comm.rank, comm.size
    if MPI.get_vendor()[0] == "Open MPI":
        comm.Barrier()
    for _ in range(2):  # Elsewhere the first also makes the ring.
        if rank == 1:
            comm.recv(source=0)
        sums, incoming = np.arange(3.0) + rank, np.zeros(1)
        requests = [comm.Iallreduce(MPI.IN_PLACE, sums), comm.Ibarrier()]
        if rank == 0:
            assert not requests[1].Test()
            comm.ssend(None, 1)
        requests.append(comm.Irecv(incoming, (rank - 1) % size, 5))
        requests.append(comm.Isend(np.array([float(rank)]), (rank + 1) % size, 5))
        assert MPI.Request.Waitany(requests) in range(4)
        MPI.Request.Waitall(requests)
        assert sums.tolist() == (np.arange(3.0) * size + sum(range(size))).tolist()
        assert (incoming[0], any(requests), left) == ((rank - 1) % size, False, [])
    comm.Free()


def test_a_first_nonblocking_call_meets_none_that_stays_on_mpi(MPI, plain):
    rank, size, delays = plain.rank, plain.size, np.random.default_rng(plain.rank)
    for step in range(30):
        grid = mpicoll.mpi.wrap(plain).Create_cart([size], [True])
        total, sides = np.full(3, rank + step), np.zeros(2, int)
        requests = [grid.Iallreduce(MPI.IN_PLACE, total)]
        for _ in range(delays.choice([0, 3, 30])):
            grid.Iprobe()
        requests.append(grid.Ineighbor_allgather(own := np.array([rank + step]), sides))
        grid.Split().Free()
        MPI.Request.Waitall(requests)
        assert total.tolist() == [sum(range(size)) + size * step] * 3
        assert sides.tolist() == [(rank + side) % size + own[0] - rank for side in (-1, 1)]
        grid.Free()


def test_counts_and_datatypes_may_go_once_a_nonblocking_call_has_begun(MPI, wrapped):
    rank, size = wrapped.rank, wrapped.size
    if rank:
        wrapped.recv(source=0)
    counts, out = np.ones(size, "i"), np.zeros(2 * size)
    with committed(MPI.DOUBLE.Create_contiguous(2)) as pair:
        request = wrapped.Igatherv(np.full(2, rank + 1.0), [out, counts, pair])
    counts[:] = 0
    for peer in range(1, size) if rank == 0 else ():
        wrapped.send(None, peer)
    request.Wait()
    assert rank or out.tolist() == np.repeat(np.arange(size) + 1, 2).tolist()


def test_messages_move_while_a_rank_waits_in_a_collective(wrapped):
    wrapped.Barrier()
    data = np.arange(1 << 20) * (wrapped.rank == 0)
    request = wrapped.Isend(data, 1) if wrapped.rank == 0 else None
    if wrapped.rank == 1:
        wrapped.Recv(data, 0)
        assert data[-1] == len(data) - 1
    wrapped.Barrier()
    assert request is None or request.Wait()


def test_derived_communicators_get_a_ring_at_first_use_and_lose_it_when_freed(MPI, wrapped):
    from mpicoll.communicator import by_id

    rank, size, group = wrapped.rank, wrapped.size, wrapped.Get_group()
    half = wrapped.Split(int(rank == 0))
    bridge = half.Create_intercomm(0, wrapped, int(rank == 0))
    grid = wrapped.Create_cart([size, 1])
    rings = len(by_id)
    for kind, comm in [
        (MPI.Intracomm, wrapped.Clone()),
        (MPI.Intracomm, wrapped.Split(0, -rank)),
        (MPI.Intracomm, wrapped.Create(group)),
        (MPI.Intracomm, wrapped.Create_group(group)),
        (MPI.Intracomm, bridge.Merge()),
        (MPI.Cartcomm, grid.Sub([True, False])),
        (MPI.Graphcomm, wrapped.Create_graph(range(1, size + 1), range(size))),
        (MPI.Distgraphcomm, wrapped.Create_dist_graph_adjacent([], [])),
    ]:
        assert isinstance(comm, kind)
        assert len(by_id) == rings
        assert comm.allgather(comm.rank) == list(range(size))
        assert len(by_id) == rings + 1
        (MPI.Comm if kind is MPI.Cartcomm else type(comm)).Free(comm)
        assert len(by_id) == rings
    for each in (grid, bridge, half, group):
        each.Free()


@pytest.mark.parametrize("is_blocking", [True, False], ids=["blocking", "nonblocking"])
def test_past_the_limit_of_rings_mpi_runs_the_calls(MPI, wrapped, left, monkeypatch, is_blocking):
    monkeypatch.setattr("mpicoll.mpi.route._MOST_RINGS", 0)
    comm = wrapped.Dup()
    for each in (is_blocking, is_blocking, True, False):
        call(comm, "Allreduce", each, MPI.IN_PLACE, x := np.array([comm.rank]))
        assert x[0] == sum(range(comm.size))
    comm.Free()
    assert len(left) == 4


def test_wrap_takes_only_communicators(MPI, world):
    with pytest.raises(TypeError, match="expected an mpi4py communicator, got Communicator"):
        mpicoll.mpi.wrap(world)
    assert mpicoll.mpi.wrap(MPI.COMM_NULL) == MPI.COMM_NULL


def one_late(comm, late, start):
    """`start()` on all ranks, on rank `late` only after it has returned on the others."""
    if comm.rank == late:
        for _ in range(comm.size - 1):
            comm.recv(tag=77)
        return start()
    request = start()
    comm.send(None, late, tag=77)
    return request


def test_repeated_nonblocking_calls_write_what_mpi_writes_whoever_is_late(
    MPI, plain, wrapped, left
):
    rank, size = plain.rank, plain.size
    for name, variants in forms(MPI, rank, size).items():
        for late, make in product([0, size - 1, None], variants[:4]):
            found = []
            for comm in (plain, wrapped):
                x = np.arange(64 * size, dtype="i") * 7 % 101 + 1000 * rank
                y = np.full_like(x, -1)
                start = partial(getattr(comm, f"I{name.lower()}"), *make(x, y))
                is_held = late is not None and comm is wrapped
                (one_late(plain, late, start) if is_held else start()).Wait()
                found.append([x.tolist(), y.tolist()])
            assert found[0] == found[1], (name, late)
    assert left == []


def test_a_request_that_is_complete_at_once_is_still_active(MPI, wrapped):
    x, out = np.arange(3.0) + wrapped.rank, np.zeros(3)
    for _ in range(20):
        requests = [MPI.REQUEST_NULL, wrapped.Iallreduce(x, out, MPI.MAX)]
        assert requests[1] and MPI.Request.Waitany(requests) == 1 and not requests[1]
        assert out.tolist() == (np.arange(3.0) + wrapped.size - 1).tolist()


@pytest.mark.parametrize("late", [0, 1])
def test_a_begun_call_meets_a_mismatch_or_a_rank_that_needs_mpi(MPI, plain, left, late):
    comm = mpicoll.mpi.wrap(plain).Dup()
    x, odd = np.zeros(4), comm.rank == 1
    comm.Barrier()
    for _ in range(4):
        comm.Ibcast(x).Wait()
    x[:] = comm.rank + 1
    with pytest.raises(mpicoll.MismatchError, match="receives 3 float64"):
        one_late(plain, late, lambda: comm.Ibcast(x[odd:])).Wait()
    assert x.tolist() == [comm.rank + 1] * 4
    with committed(MPI.DOUBLE.Create_contiguous(2)) as pair:
        for step in range(3):
            x[:] = comm.rank + step
            one_late(plain, late, lambda: comm.Ibcast([x, pair] if odd else x)).Wait()
            assert x.tolist() == [step] * 4
    assert left == ["Bcast"] * 3
    comm.Free()


def test_calls_that_all_ranks_leave_to_mpi_need_no_python_and_slow_no_others(
    MPI, plain, left, monkeypatch
):
    from mpicoll.mpi import route

    comm, x = mpicoll.mpi.wrap(plain).Dup(), np.zeros(2, "i")
    if (ring := comm.Barrier() or route.routes[comm.handle].ring).backend == "reference":
        comm.Free()
        pytest.skip(f"{ring} has no compiled code")
    with committed(MPI.INT.Create_contiguous(2)) as pair:
        for turn in range(3):
            for spec in ([x, pair], x):
                x[:] = comm.rank + turn
                comm.Bcast(spec)
                assert x.tolist() == [turn] * 2
            x[:] = comm.rank, 7
            comm.Allreduce(MPI.IN_PLACE, x, MPI.LAND)
            assert x.tolist() == [0, 1]
            monkeypatch.setattr(route.Route, "run", None)
    assert (left, route.routes[comm.handle]._blocking.doubts) == (["Bcast", "Allreduce"] * 3, {})
    comm.Free()
