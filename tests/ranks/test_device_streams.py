"""The compute stream, the ring's stream and the events between them; and messages."""

import time

import numpy as np
import pytest

import mpicoll
from mpicoll import ops
from mpicoll.conformance.inputs import values
from mpicoll.dispatch.device import messages
from tests.ranks.checks import assert_same, everyone, expected, neighbours
from tests.ranks.test_device_arrays import upload
from tests.standins import frameworks
from tests.standins.fixtures import cuda_comm, library, pretence  # noqa: F401

# ruff: noqa: F811
LARGE = (40_000,)


@pytest.fixture
def comm(cuda_comm):
    yield cuda_comm
    cuda_comm.barrier()


@pytest.fixture
def patient(monkeypatch):
    """However loaded the machine is, a receiver is in time."""
    monkeypatch.setattr(messages, "PATIENCE", 60)


def own_stream(comm):
    return comm._engine.devices.timeline.stream_on(comm.memory().device)


def test_an_asynchronous_call_waits_for_its_input_and_wait_orders_its_result(comm, library):
    inputs = everyone(comm, (100,), "int16")
    with frameworks.Stream():
        memory = comm.memory(library)
        x = upload(memory, inputs[comm.rank])
        works = [comm.allreduce(x, op, async_op=True) for op in ("sum", "max")]
        del x
        litter = [memory.from_host(np.zeros(100, np.int16)) for _ in range(4)]
        for work, op in zip(works, ("sum", "max"), strict=True):
            assert_same(memory.to_host(work.wait()), expected(comm, "allreduce", inputs, op=op))
        assert not any(memory.to_host(each).any() for each in litter)


def test_the_compute_stream_runs_on_until_it_is_told_to_wait(comm):
    memory, controls, stream = comm.memory(), comm.controls, own_stream(comm)
    inputs = everyone(comm, (10,), "int32")
    x = memory.from_host(inputs[comm.rank])
    controls.stall(memory, stream=stream)
    try:
        ops.c_allreduce_sum(x, comm.ring_id, use_calc_stream=False, out=x)
        ops.c_sync_calc_stream(x)
        assert controls.backlog(memory) == 0
        ops.c_wait_comm(x, comm.ring_id)
        time.sleep(0.02)
        assert controls.backlog(memory) > 0
    finally:
        controls.stall(memory, False, stream)
    assert_same(memory.to_host(x), expected(comm, "allreduce", inputs))


def test_wait_compute_holds_the_rings_stream_and_not_the_host(comm):
    memory, controls, stream = comm.memory(), comm.controls, own_stream(comm)
    controls.stall(memory)
    try:
        ops.c_wait_compute(memory.from_host(np.ones(3)), comm.ring_id)
        time.sleep(0.02)
        assert controls.backlog(memory, stream) == 1
    finally:
        controls.stall(memory, False)


def test_sync_comm_stream_holds_the_host(comm):
    memory = comm.memory()
    ops.c_allgather(memory.from_host(np.ones(3)), comm.ring_id, use_calc_stream=False)
    ops.c_sync_comm_stream(ring_id=comm.ring_id)
    assert comm.controls.backlog(memory, own_stream(comm)) == 0


@pytest.mark.parametrize("later", [False, True])
def test_barrier_drains_the_compute_stream(comm, library, later):
    with frameworks.Stream():
        memory = comm.memory(library)
        comm.allreduce(upload(memory, np.ones(3)))
        memory.from_host(np.ones(3))
        mark = memory.device.record(memory.stream)
        before = comm.controls.calls("ncclAllReduce")
        comm.barrier(async_op=True).wait() if later else comm.barrier()
        assert comm.controls.calls("ncclAllReduce") == before + 1
        assert mark.done()


def test_calls_on_different_streams_keep_their_order(comm, library):
    inputs = everyone(comm, (20,), "int64")
    x = upload(comm.memory(library), inputs[comm.rank])
    comm.allreduce(x, out=x)
    for _ in range(2):
        with frameworks.Stream():
            comm.allreduce(x, "max", out=x)
    comm.allreduce(x, out=x, async_op=True)
    result = comm.memory(library).to_host(comm.allreduce(x, "min"))
    assert_same(result, expected(comm, "allreduce", inputs) * comm.size)


def test_x_and_out_may_belong_to_different_libraries(comm, library):
    inputs = everyone(comm, (20,), "int32")
    with frameworks.Stream():
        x = upload(comm.memory(library), inputs[comm.rank])
        out = comm.allreduce(
            x, out=comm.memory().empty((20,), x.dtype if library == "cupy" else "i4")
        )
    assert_same(comm.memory().to_host(out), expected(comm, "allreduce", inputs))


@pytest.mark.parametrize("later", [False, True])
def test_graph_capture_is_refused(comm, library, later):
    with frameworks.Stream():
        memory = comm.memory(library)
        x = upload(memory, np.ones(3))
        memory.synchronize()
        comm.controls.capture(memory, comm.rank == 0)
        try:
            with pytest.raises(mpicoll.MpicollError, match="capturing a graph"):
                comm.allreduce(x, async_op=True).wait() if later else comm.allreduce(x)
        finally:
            comm.controls.capture(memory, False)
        assert memory.to_host(comm.allreduce(x)).tolist() == [comm.size] * 3


@pytest.mark.mpi(min_size=2)
def test_a_ready_receiver_gets_the_message_from_the_library(comm, patient):
    memory, (after, before) = comm.memory(), neighbours(comm)
    inputs = everyone(comm, (200, 300))
    x = memory.from_host(inputs[comm.rank])
    assert comm.explain("send", x).path == "native"
    assert comm.explain("send", x[0]).path == "staged"
    sends = comm.controls.calls("ncclSend")
    assert_same(memory.to_host(comm.sendrecv(x, after, before)), inputs[before])
    comm.sendrecv(x[:, ::2], after, mpicoll.ANY, tag=5, out=x[:, 1::2])
    assert_same(memory.to_host(x[:, 1::2]), inputs[before][:, ::2])
    assert comm.controls.calls("ncclSend") == sends + 2
    if comm.rank == 0:
        comm.send(x[:, ::2], 1)
        assert comm.controls.calls("ncclSend") == sends + 3
    elif comm.rank == 1:
        assert_same(memory.to_host(comm.recv(0, like=x)), inputs[0][:, ::2])


def test_sends_finish_before_their_receives_begin(comm):
    memory, (after, before) = comm.memory(), neighbours(comm)
    inputs = everyone(comm, LARGE)
    x = memory.from_host(inputs[comm.rank])
    comm.send(x, after, tag=1)
    comm.send(x[::-1], after, tag=2)
    comm.allreduce(x, "max")
    assert comm.probe(before) == (before, 1)
    assert_same(memory.to_host(comm.recv(before, tag=2, like=x)), inputs[before][::-1])
    assert_same(memory.to_host(comm.recv(before, tag=1, out=x)), inputs[before])


@pytest.mark.mpi(min_size=2)
def test_host_and_asynchronous_receivers_take_device_messages(comm, patient):
    memory, sent = comm.memory(), values(LARGE, "float32", 0)
    if comm.rank == 0:
        for _ in range(3):
            comm.send(memory.from_host(sent), 1)
        comm.send(memory.from_host(sent), 1, async_op=True).wait()
        comm.send(sent, 1)
    elif comm.rank == 1:
        assert_same(comm.recv(0), sent)
        assert_same(comm.recv(0, out=np.empty_like(sent)), sent)
        for later in (True, False, False):
            result = comm.recv(0, out=memory.empty(LARGE, sent.dtype), async_op=later)
            assert_same(memory.to_host(result.wait() if later else result), sent)


@pytest.mark.mpi(min_size=2)
def test_a_wrong_out_does_not_lose_the_message(comm):
    memory, (after, before) = comm.memory(), neighbours(comm)
    inputs = everyone(comm, LARGE)
    x = memory.from_host(inputs[comm.rank])
    with pytest.raises(mpicoll.MismatchError, match="still there"):
        comm.sendrecv(x, after, before, out=x[1:])
    assert_same(memory.to_host(comm.recv(before, like=x)), inputs[before])


@pytest.mark.mpi(min_size=2)
def test_messages_cross_asynchronous_collectives(comm):
    memory, (after, before) = comm.memory(), neighbours(comm)
    inputs = everyone(comm, LARGE, "int32")
    x = memory.from_host(inputs[comm.rank])
    for round in range(6):
        early = (comm.rank + round) % 3 == 0
        work = comm.allreduce(x, async_op=True) if early else None
        received = comm.sendrecv(x, after, before)
        total = (work or comm.allreduce(x, async_op=True)).wait()
        assert_same(memory.to_host(received), inputs[before])
        assert_same(memory.to_host(total), expected(comm, "allreduce", inputs))
