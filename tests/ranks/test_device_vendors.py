"""What differs between vendors, each on its stand-in: paths, statuses, streams and strides."""

import numpy as np
import pytest

from mpicoll.conformance.inputs import values
from mpicoll.kernels.device.binding import VendorError
from tests.ranks.checks import assert_same, everyone, expected
from tests.standins.fixtures import device_comm  # noqa: F401

PATHS = [
    # dtype, op, and the path on cuda, mlu, xpu and rocm
    ("float32", "sum", "native native native native"),
    ("float32", "avg", "native widened widened widened"),
    ("float32", "max", "widened widened widened widened"),
    ("float64", "sum", "native staged native native"),
    ("float64", "prod", "native staged staged native"),
    ("float64", "min", "widened staged widened widened"),
    ("bfloat16", "sum", "widened widened widened widened"),
    ("int8", "sum", "native widened widened widened"),
    ("int16", "sum", "widened native widened widened"),
    ("int64", "sum", "native staged native native"),
    ("uint32", "max", "native native widened native"),
    ("uint64", "min", "native staged staged native"),
    ("bool", "bxor", "widened widened widened widened"),
    ("int32", "band", "staged staged staged staged"),
    ("complex64", "sum", "native native native native"),
    ("complex64", "prod", "staged staged staged staged"),
]
ALLREDUCE = {
    "cuda": "ncclAllReduce",
    "mlu": "cnclAllReduce",
    "xpu": "bkcl_all_reduce",
    "rocm": "ncclAllReduce",
}
ALLOCATE = {"cuda": "cudaMalloc", "mlu": "cnrtMalloc", "xpu": "xpu_malloc", "rocm": "hipMalloc"}


@pytest.fixture
def comm(device_comm):  # noqa: F811
    return device_comm


def test_explain_names_the_path_that_runs(comm):
    memory, column = comm.memory(), list(ALLREDUCE).index(comm.vendor)
    for dtype, op, paths in PATHS:
        if dtype == "int8" and comm.size == 1:
            continue  # Sums that saturate only show on several ranks.
        inputs = [np.arange(rank, rank + 9).astype(dtype) for rank in range(comm.size)]
        x = memory.from_host(inputs[comm.rank])
        choice = comm.explain("allreduce", x, op=op)
        assert (choice.backend, choice.path) == (comm.vendor, paths.split()[column]), (dtype, op)
        before = comm.controls.calls(ALLREDUCE[comm.vendor])
        result = memory.to_host(comm.allreduce(x, op))
        assert comm.controls.calls(ALLREDUCE[comm.vendor]) - before == (choice.path != "staged")
        wanted = expected(comm, "allreduce", inputs, op=op)
        np.testing.assert_allclose(result.astype(complex), wanted.astype(complex), rtol=1e-6)


@pytest.mark.mpi(min_size=2)
def test_the_contract_holds_where_the_library_alone_would_break_it(comm):
    memory = comm.memory()
    for dtype, op in [("int8", "sum"), ("float16", "max"), ("float32", "min"), ("bool", "sum")]:
        inputs = everyone(comm, (200,), dtype)
        result = memory.to_host(comm.allreduce(memory.from_host(inputs[comm.rank]), op))
        wanted = expected(comm, "allreduce", inputs, op=op)
        numbers = wanted == wanted
        assert_same(result[numbers], wanted[numbers], dtype)
        assert_same(result == result, numbers, dtype)
    inputs = [
        np.array([256 if rank == comm.size - 1 else 1], "bfloat16") for rank in range(comm.size)
    ]
    total = comm.allreduce(memory.from_host(inputs[comm.rank]))
    assert_same(memory.to_host(total), expected(comm, "allreduce", inputs))


def test_a_blocking_call_returns_once_it_is_queued(comm):
    memory = comm.memory()
    x = memory.from_host(np.full(5, comm.rank + 1, np.float32))
    comm.controls.stall(memory)
    try:
        comm.allreduce(x, out=x)
        assert comm.controls.backlog(memory) > 0
    finally:
        comm.controls.stall(memory, False)
    comm.barrier()
    assert comm.controls.backlog(memory) == 0
    assert memory.to_host(x).tolist() == [comm.size * (comm.size + 1) / 2] * 5


def test_a_receive_does_not_race_with_pending_work(comm):
    memory, after, before = comm.memory(), (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    comm.barrier()
    x = memory.from_host(np.ones(100_000, np.float32))
    for _ in range(100 if comm.size == 2 and comm.vendor == "cuda" else 5):
        x = comm.sendrecv(x, after, before, out=memory.from_host(np.zeros(100_000, np.float32)))
    assert memory.to_host(x).mean() == 1


def test_copies_between_any_strides_leave_the_gaps_alone(comm):
    memory = comm.memory()
    whole = values((6, 10, 8), "int16", comm.rank)
    parts = [np.s_[:, ::2, 1], np.s_[::-1, 3:8, -2], np.s_[:, 4, 7:2:-1], np.s_[..., :5, 0]]
    for source, target in zip(parts, parts[1:] + parts[:1], strict=True):
        wanted, there = whole.copy(), memory.from_host(whole)
        wanted[target] = whole[source]
        memory.copy(there[target], there[source])
        assert_same(memory.to_host(there), wanted)
        assert_same(
            memory.to_host(there.transpose(2, 0, 1)[source]), wanted.transpose(2, 0, 1)[source]
        )


@pytest.mark.parametrize("rows", [4, 3000])
def test_take_gathers_rows_and_zeros(comm, rows):
    memory, table, wanted = comm.memory(), values((rows, 16), "float32", 0), np.array([3, -1, 0, 3])
    result = memory.to_host(memory.take(memory.from_host(table), wanted))
    assert_same(result, np.stack([table[3], np.zeros(16, "f4"), table[0], table[3]]))


def test_a_failing_status_raises_with_the_vendors_words(comm):
    with pytest.raises(VendorError, match=f"{ALLOCATE[comm.vendor]} failed: out of memory"):
        comm.memory().empty((1 << 40,), np.dtype(np.uint8))


@pytest.mark.parametrize("device_comm", ["cuda"], indirect=True)
def test_calls_and_rings_leak_nothing(comm):
    memory = comm.memory()
    x = memory.from_host(np.ones(64, np.float16))

    def churn(rings):
        for _ in range(rings):
            with comm.dup() as ring:
                for _ in range(3):
                    ring.allreduce(ring.allreduce(x, async_op=True).wait())
        comm.barrier()
        return comm.controls.resources()

    settled = churn(2)
    assert churn(6) <= settled + 8
    assert comm.controls.communicators() == 1
