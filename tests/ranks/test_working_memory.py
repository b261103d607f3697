"""The reference needs at most 64 MiB beside the caller's contiguous arrays."""

import tracemalloc

import numpy as np
import pytest

LIMIT = 64 << 20


@pytest.mark.slow
@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("dtype", ["f2", "c8"])
def test_the_reference_keeps_to_its_working_memory(world, dtype):
    rank, size = world.rank, world.size
    x = np.zeros((2, size, 40_000_000 // (size * np.dtype(dtype).itemsize)), dtype)
    flat, rows = x.reshape(-1), x.size // size
    other, own = np.zeros_like(flat), flat[rank * rows :][:rows]
    column = other[:rows].reshape(2, 1, -1)
    after, before = (rank + 1) % size, (rank - 1) % size
    with world.dup(backend="reference") as comm:
        calls = {
            "allreduce": lambda: comm.allreduce(flat, "prod", out=other),
            "allreduce in place": lambda: comm.allreduce(x, "avg", out=x),
            "allreduce_many": lambda: comm.allreduce_many([flat], out=[flat]),
            "reduce in place": lambda: comm.reduce(flat, out=flat),
            "reduce_scatter in place": lambda: comm.reduce_scatter(flat, out=own),
            "reduce_scatter on axis 1": lambda: comm.reduce_scatter(x, axis=1, out=column),
            "broadcast in place": lambda: comm.broadcast(flat, out=flat),
            "allgather in place": lambda: comm.allgather(own, out=flat),
            "allgather on axis 1": lambda: comm.allgather(column, axis=1, out=x),
            "gather": lambda: comm.gather(own, out=other),
            "scatter in place": lambda: comm.scatter(flat, out=own),
            "alltoall in place": lambda: comm.alltoall(flat, out=flat),
            "alltoallv": lambda: comm.alltoallv(flat, [rows] * size, out=other),
            "alltoallv in place": lambda: comm.alltoallv(flat, [rows] * size, out=flat),
            "allgatherv in place": lambda: comm.allgatherv(own, out=flat),
            "sendrecv": lambda: comm.sendrecv(flat, after, before, out=other),
        }
        peaks = {name: peak(comm, call) for name, call in calls.items()}
    assert {name: used for name, used in peaks.items() if used > LIMIT} == {}


def peak(comm, call):
    comm.barrier()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
