"""Blocking messages: their order, wildcards, and patterns that deadlock plain MPI."""

import numpy as np
import pytest

import mpicoll
from mpicoll import ANY
from mpicoll.conformance.inputs import values
from tests.ranks.checks import REPEATS, assert_same, neighbours

each_size = pytest.mark.parametrize("length", [0, 3, 5_000, 400_000])


def message(length, rank, seed):
    return values((length,), "i8", rank, seed, edges=False)


@pytest.fixture(autouse=True)
def apart(comm):
    """Keeps a quick rank's next test from reaching a wildcard of this one."""
    comm.barrier()


@each_size
def test_tags_may_be_taken_out_of_order(comm, length):
    after, before = neighbours(comm)
    tags = [0, 7, 2**63 - 1]
    for repeat in range(4 if length < 10_000 else 1):
        for i, tag in enumerate(tags):
            comm.send(message(length, comm.rank, 3 * repeat + i), after, tag=tag)
        for i, tag in reversed(list(enumerate(tags))):
            assert_same(comm.recv(before, tag=tag), message(length, before, 3 * repeat + i))


def test_one_tag_keeps_its_order_whatever_the_sizes(comm):
    after, before = neighbours(comm)
    lengths = [3] * 6 + [200_000, 3, 0, 3, 9_000, 3] + [100] * 300
    for seed, length in enumerate(lengths):
        comm.send(message(length, comm.rank, seed), after)
    for seed, length in enumerate(lengths):
        assert_same(comm.recv(before), message(length, before, seed), seed)


@each_size
def test_a_send_may_cross_a_collective_and_its_array_be_reused(comm, length):
    after, before = neighbours(comm)
    for seed in REPEATS:
        comm.send(x := message(length, comm.rank, seed), after)
        x[:] = 0
        assert comm.allreduce(1) == comm.size
        assert_same(comm.recv(before, out=x), message(length, before, seed))


@each_size
def test_a_message_to_oneself(comm, length):
    for seed in REPEATS:
        comm.send(x := message(length, 0, seed), comm.rank)
        x[:] = 0
        assert_same(comm.recv(comm.rank), message(length, 0, seed))


def test_ping_pong(comm):
    partner, x = comm.rank ^ 1, np.zeros(5, np.int64)
    for number in range(200 if partner < comm.size else 0):
        if number % 2 == comm.rank % 2:
            comm.send(x + 1, partner)
        else:
            assert comm.recv(partner, out=x) is x
            assert x.tolist() == [number + 1] * 5


def test_a_peer_of_none_skips_that_half(comm):
    after = comm.rank + 1 if comm.rank + 1 < comm.size else None
    before = comm.rank - 1 if comm.rank else None
    for seed in REPEATS:
        out = np.zeros(4, np.int64)
        found = comm.sendrecv(message(4, comm.rank, seed), after, before, out=out)
        assert_same(found, None if before is None else message(4, before, seed))
        assert comm.rank or not out.any()
    assert comm.send(out, None) is comm.recv(None) is None
    assert comm.send_object(1, None) is comm.recv_object(None) is None


def test_any_source_and_any_tag(comm):
    for seed in REPEATS:
        comm.send(np.array([comm.rank, seed]), 0, tag=10 + comm.rank)
        if comm.rank == 0:
            found = [comm.recv(ANY, tag=ANY).tolist() for _ in range(comm.size)]
            assert sorted(found) == [[rank, seed] for rank in range(comm.size)]
        comm.barrier()


def test_probe_tells_without_receiving(comm):
    comm.send(message(comm.rank * 30_000, comm.rank, 0), 0, tag=10 + comm.rank)
    for _ in range(comm.size if comm.rank == 0 else 0):
        source, tag = status = comm.probe()
        assert tag == 10 + source
        assert comm.probe(status.source) == comm.probe(tag=status.tag) == status
        assert_same(comm.recv(source, tag=tag), message(source * 30_000, source, 0))


def test_rings_keep_their_messages_apart(comm):
    after, before = neighbours(comm)
    with comm.dup() as other:
        for number in REPEATS:
            comm.send(np.array([number]), after)
            other.send(np.array([-1]), after)
            assert (other.recv(before), comm.recv(before)) == (-1, number)


@each_size
def test_a_message_that_does_not_fit_out_is_kept(comm, length):
    after, before = neighbours(comm)
    for seed in REPEATS:
        comm.send(message(length, comm.rank, seed), after)
        for out in (np.zeros(length + 1, "i8"), np.zeros(length, "f8")) if seed % 3 == 0 else ():
            with pytest.raises(mpicoll.MismatchError, match=rf"int64 \({length},\)"):
                comm.recv(before, out=out)
            assert not out.any()
        assert_same(comm.recv(before, out=np.zeros(length, "i8")), message(length, before, seed))


def test_arrays_and_objects_are_not_taken_for_each_other(comm):
    after, before = neighbours(comm)
    comm.send_object({"from": comm.rank}, after)
    comm.send(np.arange(3), after)
    with pytest.raises(mpicoll.MismatchError, match="use recv_object"):
        comm.recv(before)
    assert comm.recv_object(before) == {"from": before}
    with pytest.raises(mpicoll.MismatchError, match="use recv"):
        comm.recv_object(before)
    assert_same(comm.recv(before), np.arange(3))


def test_bad_arguments_send_nothing(comm):
    x, me = np.ones(2), comm.rank
    for _ in REPEATS:
        comm.sendrecv(x, me, me)
    for kind, text, call in [
        (ValueError, "dest -1 is not a rank", lambda: comm.send(x, -1)),
        (ValueError, "dest", lambda: comm.send(x, ANY)),
        (ValueError, "source", lambda: comm.recv(comm.size)),
        (ValueError, "source", lambda: comm.sendrecv(x, me, comm.size)),
        (ValueError, "tag", lambda: comm.send(x, me, tag=-1)),
        (ValueError, "tag", lambda: comm.send(x, me, tag=ANY)),
        (TypeError, "tag", lambda: comm.send(x, me, tag="a")),
        (TypeError, "list", lambda: comm.send([1], me)),
        (TypeError, "send_object", lambda: comm.send(np.array([None]), me)),
        (ValueError, "read-only", lambda: comm.sendrecv(x, me, me, out=np.broadcast_to(1.0, 2))),
    ]:
        with pytest.raises(kind, match=text):
            call()
    assert comm.sendrecv(7, me, me) == 7
