"""A rank that waits in compiled code takes in what its peer must send before it can come."""

import numpy as np
import pytest

from mpicoll.transport.waiting import Backoff

pytestmark = pytest.mark.ranks(2, 3)
LARGE = np.arange(1 << 18)


@pytest.fixture
def ring(world, one_host, monkeypatch):
    """Neither Python's turn nor the progress thread comes to its help."""
    with world.dup(backend="shm") as ring:
        ring.barrier()
        host = ring._engine.channel._segment.host
        usual, host.patience = host.patience, 3600 * 10**9
        monkeypatch.setattr(Backoff, "main_sleeps", True)
        yield ring
        host.patience = usual
        monkeypatch.undo()


def test_the_programs_own_mpi_transfers_move(ring):
    mpi, out = ring.to_mpi4py(), np.zeros_like(LARGE)
    request = mpi.Irecv(out, 0) if ring.rank == 1 else None
    ring.barrier()
    if ring.rank == 0:
        mpi.Ssend(LARGE, 1)
    ring.barrier()
    if request is not None:
        request.Wait()
        assert np.array_equal(out, LARGE)
    mpi.Free()


def test_a_pending_send_on_another_ring_moves(world, ring):
    work = world.send(LARGE, 1, async_op=True) if ring.rank == 0 else None
    if ring.rank == 1:
        assert np.array_equal(world.recv(0), LARGE)
    ring.barrier()
    assert work is None or work.wait() is None


@pytest.mark.parametrize(("count", "length"), [(600, 3), (40, 1 << 12)])
def test_more_than_a_pipe_holds_is_taken_in(ring, count, length):
    for number in range(count if ring.rank == 0 else 0):
        ring.send(LARGE[:length] + number, 1)
    ring.barrier()
    for number in range(count if ring.rank == 1 else 0):
        assert np.array_equal(ring.recv(0), LARGE[:length] + number)


def test_a_wait_lets_in_what_a_posted_receive_is_behind(ring):
    if ring.rank == 1:
        work = ring.recv(0, tag=2, async_op=True)
    ring.barrier()
    if ring.rank == 0:
        ring.send(LARGE, 1, tag=1, async_op=True)
        ring.send(LARGE + 1, 1, tag=2, async_op=True)
        while ring._messages.core.box.under_way:  # A blocking send would ask for room.
            ring._messages.core.advance(None, 0)
    ring.barrier()
    if ring.rank == 1:
        assert np.array_equal([ring.recv(0, tag=1), work.wait()], [LARGE, LARGE + 1])


def test_a_broadcast_in_place_leaves_the_roots_file_alone(ring, tmp_path):
    with (path := tmp_path / f"sparse{ring.rank}").open("wb") as file:
        file.truncate(4 << 20)
    x = np.asarray(np.memmap(path, mode="r+"))
    ring.broadcast(np.zeros(3, x.dtype), out=np.zeros(3, x.dtype))
    before = path.stat().st_mtime_ns
    ring.broadcast(x, out=x)
    assert ring.rank or path.stat().st_mtime_ns == before
