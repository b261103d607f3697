"""use_calc_stream=False, a Work as an input, the operators that synchronise, and c_comm_init."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mpicoll
from mpicoll import MismatchError, PeerError, Work, ops
from tests.operator_cases import CASES, cases_with, data


def test_queued_operators_give_their_results_in_any_order(comm):
    cases = cases_with("use_calc_stream")
    works = [
        case.call(comm, *case.inputs(comm.rank, comm.size, "float32"), use_calc_stream=False)
        for case in cases
    ]
    for case, work in list(zip(cases, works, strict=True))[:: -1 if comm.rank % 2 else 1]:
        assert isinstance(work, Work)
        case.check(work.wait(), case.expected(comm, "float32"))


def test_every_input_may_be_a_work(comm, world):
    for case in CASES:
        for ring in (comm, world):
            inputs = [
                ops.c_identity(each, ring.ring_id, use_calc_stream=False)
                for each in case.inputs(comm.rank, comm.size, "float64")
            ]
            case.check(case.call(comm, *inputs), case.expected(comm, "float64"))


def test_a_chain_is_queued_without_waiting_and_sends_keep_their_order(comm):
    queued = {"ring_id": comm.ring_id, "use_calc_stream": False}
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    released = threading.Event()
    x = comm.enqueue(lambda: released.wait(60) and np.array([comm.rank]))
    gathered = ops.c_allgather(x, **queued)
    total = ops.c_allreduce_sum(gathered, **queued)
    ops.send_v2(total, after, **queued)
    ops.partial_send(np.array([-1, -2]), after, num=2, id=1, **queued)
    assert not total.done()
    released.set()
    ops.send_v2(np.array([-3]), after, comm.ring_id)
    received = [ops.recv_v2(before, comm.ring_id).tolist() for _ in range(3)]
    assert received == [[comm.size * r for r in range(comm.size)], [-2], [-3]]
    comm.synchronize()


def test_a_pending_receive_does_not_hold_up_a_send(comm):
    queued = {"ring_id": comm.ring_id, "use_calc_stream": False}
    whole = data((comm.size, 50_000), "float32", 0)
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    part = ops.partial_recv(before, out_shape=whole.shape, num=comm.size, id=comm.rank, **queued)
    joined = ops.partial_allgather(part, **queued)
    ops.partial_send(whole, after, num=comm.size, id=after, **queued)
    assert_array_equal(ops.c_sync_comm_stream(joined, comm.ring_id), whole)


@pytest.mark.parametrize("wait", [ops.c_sync_comm_stream, ops.c_wait_comm, ops.barrier])
def test_synchronising_finishes_queued_work_and_raises_its_error(comm, wait):
    x = np.ones(3)
    assert ops.c_wait_compute(ops.c_sync_calc_stream(x), comm.ring_id) is x
    work = ops.c_allreduce_sum(x, comm.ring_id, use_calc_stream=False, out=x)
    assert wait(x, ring_id=comm.ring_id) is x
    assert x.tolist() == [comm.size] * 3
    assert wait(work, ring_id=comm.ring_id) is x
    ops.c_allreduce_avg(np.arange(3), comm.ring_id, use_calc_stream=False)
    with pytest.raises(TypeError, match="avg"):
        wait(ring_id=comm.ring_id)


@pytest.mark.parametrize("blocking", [True, False])
def test_an_input_that_failed_on_one_rank_fails_on_all(comm, blocking):
    x = comm.enqueue(lambda: np.ones(2) * (1 / comm.rank))
    with pytest.raises(PeerError if comm.rank else ZeroDivisionError, match="division by zero"):
        ops.c_sync_calc_stream(ops.c_allgather(x, comm.ring_id, use_calc_stream=blocking))
    comm.barrier()


def test_c_comm_init_registers_rings(world):
    with ops.c_comm_init() as first, ops.c_comm_init(range(world.size), ring_id=0) as second:
        assert first is second is world
    with ops.c_comm_init(ring_id=9000, nranks=world.size, rank=world.rank) as ring:
        assert mpicoll.get_comm(9000) is ring
        with pytest.raises(ValueError, match=r"c_comm_init: .*ring_id 9000 is already in use"):
            ops.c_comm_init(ring_id=9000)
    evens = list(range(0, world.size, 2))[::-1]
    ring = ops.c_comm_init(np.array(evens), ring_id=9001)
    if world.rank % 2:
        assert ring is None
    else:
        with ring:
            assert ops.c_allgather(world.rank, ring_id=9001).tolist() == evens
    with pytest.raises(ValueError, match="unknown ring_id 9001"):
        ops.barrier(ring_id=9001)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("wrong", [{"nranks": 77}, {"ring_id": -1}, {"ring_id": 9003}])
def test_c_comm_init_with_one_wrong_rank_fails_on_all(world, wrong):
    attrs = {"ring_id": 9002} | (wrong if world.rank == 0 else {})
    refusals = (ValueError, PeerError, MismatchError)
    with pytest.raises(refusals, match=str(*wrong.values())):
        ops.c_comm_init(range(world.size), **attrs)
    world.barrier()
