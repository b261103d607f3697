"""Fortran and strided arrays, padded records and buffers, where compiled code takes them."""

import array
import random
import tracemalloc

import numpy as np
import pytest

from tests.ranks.checks import REPEATS, assert_same, everyone, expected

WHOLE = ["allreduce", "reduce", "scan", "exscan", "broadcast"]


@pytest.mark.parametrize("shape", [(2, 3), (5, 3, 7), (301, 203)])
@pytest.mark.parametrize("name", WHOLE)
def test_values_meet_by_index_as_ranks_change_their_orders(comm, name, shape):
    """A ring gives up Fortran's order once ranks have differed, so each ending gets its own."""
    for last_orders in ("FC", "CF", "FF"):
        with comm.dup() as ring:
            for turn, orders in enumerate(["FF"] * 4 + [last_orders, "FF"]):
                inputs = everyone(ring, shape, seed=turn)
                x_order, out_order = orders if ring.rank == ring.size - 1 else "FF"
                x = inputs[ring.rank].copy(x_order)
                out = x if turn % 4 == 1 else np.zeros(shape, x.dtype, out_order)
                found = getattr(ring, name)(x, out=out, async_op=turn % 4 >= 2)
                found = found.wait() if turn % 4 >= 2 else found
                assert_same(found, expected(ring, name, inputs), f"{orders} in turn {turn}")


def test_fortran_arrays_that_overlap_or_have_no_out(comm):
    with comm.dup() as ring:
        for turn in REPEATS:
            inputs, room = everyone(ring, (40, 30), seed=turn), np.zeros((40, 31), "f4", "F")
            room[:, 1:] = inputs[ring.rank]
            found = ring.allreduce(room[:, 1:])
            assert found.flags.c_contiguous
            assert_same(found, wanted := expected(ring, "allreduce", inputs))
            assert_same(ring.allreduce(room[:, 1:], out=room[:, :-1]), wanted)


def test_fortran_arrays_on_all_ranks_are_not_copied(world):
    x = np.asfortranarray(everyone(world, (600, 500))[world.rank])
    with world.dup() as ring:
        if ring.backend == "reference":
            pytest.skip("the reference copies them")
        ring.allreduce(x.copy("F"), out=(out := np.empty_like(x)))
        tracemalloc.start()
        ring.allreduce(x, out=out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < x.nbytes // 2


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8", "c16"])
def test_an_asynchronous_receive_fills_a_strided_out_once(comm, dtype):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    cuts = [slice(None), slice(1, -1), slice(None, None, -1), slice(1, None, 3), slice(2, 3), 4]
    for seed in range(40):
        draw = random.Random(seed)
        shape = draw.choice([(7, 6, 5), (7, 6, 5), (7, 90, 70)])
        where, axes = (*draw.choices(cuts, k=3), None), draw.sample(range(3), 3)
        grids = [each.transpose(axes) for each in everyone(comm, shape, dtype, seed)]
        grid, wanted = grids[comm.rank], grids[comm.rank].copy()
        x, out, wanted[where] = grid[where].copy(), grid[where], grids[before][where]
        if seed % 4 == 0:  # It has come before it is asked for.
            sent = comm.send(x, after, async_op=True)
            comm.probe(before)
            work = comm.recv(before, out=out, async_op=True)
        elif seed % 4 == 1:
            sent = work = comm.sendrecv(x, after, before, out=out, async_op=True)
        else:
            work = comm.recv(before, out=out, async_op=True)
            if seed % 4 == 3:
                work.add_done_callback(id)
            comm.barrier()
            sent = comm.send(x, after, async_op=True)
        assert work.wait() is out and sent.wait() is (out if sent is work else None)
        assert_same(grid, wanted, seed)
        out[...] = 0
        assert not work.wait().any()


def test_a_strided_out_may_cross_what_is_still_being_sent(comm):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for turn in REPEATS:
        grids = everyone(comm, (2, 30_000), "c16", turn)
        wanted, flat = grids[before][0].copy(), grids[comm.rank].reshape(-1)
        work = comm.sendrecv(flat[:30_000], after, before, out=flat[::2], async_op=True)
        assert_same(work.wait(), wanted)


@pytest.mark.parametrize("kind", [bytearray, lambda v: array.array("h", v)])
def test_python_s_buffers_are_written_and_let_go_of(comm, kind):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for turn in REPEATS:
        x, out, total = kind([comm.rank, turn]), kind([0, 0]), sum(range(comm.size))
        assert comm.sendrecv(x, after, before, out=out) is out and list(out) == [before, turn]
        assert comm.allreduce(memoryview(x), out=out) is out
        assert list(out) == [total, turn * comm.size]
        assert comm.allreduce_many([x], "max", out=[out])[0] is out
        assert list(out) == comm.allreduce_many([x], "max")[0].tolist() == [comm.size - 1, turn]
        assert comm.broadcast(None if comm.rank else bytes([turn, 7])).tolist() == [turn, 7]
        with pytest.raises(ValueError, match="read-only"):
            comm.allreduce(bytes(2), out=bytes(2))
        x.append(0)
        out.append(0)


@pytest.mark.parametrize("count", [4, 9000])
def test_padding_may_be_written_but_no_field_that_a_view_leaves_out(comm, count):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    padded = np.dtype([("mass", "f8"), ("id", "i4")], align=True)
    full = np.dtype([*padded.descr[:2], ("kept", "i4")])
    # It equals `padded`, whose gaps NumPy's own copies overwrite from version 2.5.
    some = full[["mass", "id"]]

    def records(rank, turn):
        whole = np.zeros(count, full)
        whole["mass"], whole["id"], whole["kept"] = np.arange(count) / 2 + turn, rank, 5 + rank
        return whole

    for turn in REPEATS:
        x = records(comm.rank, turn)[["mass", "id"]]
        assert x.dtype == padded
        for source, call in [
            (before, lambda out, x=x: comm.sendrecv(x, after, before, out=out)),
            (0, lambda out, x=x: comm.broadcast(x, out=out)),
        ]:
            wanted = records(source, turn)[["mass", "id"]].tolist()
            assert call(np.zeros(count + 1, padded)[1:]).tolist() == wanted
            for view in (lambda w: w[["mass", "id"]], lambda w: np.frombuffer(w.data, some)):
                assert call(view(whole := records(99, 0))).tolist() == wanted
                assert set(whole["kept"]) == {104}
            (whole := np.zeros(count, padded).view(full))["kept"] = 104
            assert call(whole[["mass", "id"]]).tolist() == wanted and set(whole["kept"]) == {104}
