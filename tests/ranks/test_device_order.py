"""device_order="exact": the reference's bits, and what they cost. On the stand-in GPU."""

from dataclasses import replace

import numpy as np
import pytest

import mpicoll
from mpicoll import dtypes
from mpicoll.collectives import ALLREDUCE
from mpicoll.kernels.device import trials
from mpicoll.kernels.device.runtime import Device
from tests.ranks.checks import assert_same, everyone, expected
from tests.ranks.test_device_arrays import upload
from tests.standins import frameworks
from tests.standins.fixtures import cuda_comm, library, pretence  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.mpi(min_size=2)
COUNTS = ("launches", "bytes sent", "bytes to the host")


@pytest.fixture
def comm(cuda_comm):
    return cuda_comm


def costs(ring, controls, call):
    ring.synchronize()
    before = [controls.calls(name) for name in COUNTS]
    call()
    ring.synchronize()
    return [controls.calls(name) - count for name, count in zip(COUNTS, before, strict=True)]


def test_every_reduction_has_the_references_bits_without_the_host(comm, library):
    memory = comm.memory(library)
    for op, defined in dtypes.REDUCTIONS.items():
        for dtype in defined if comm.size == 3 else ("bfloat16", "float32"):
            if np.dtype(dtype) not in defined:
                continue
            inputs = everyone(comm, (131,), dtype)
            x = upload(memory, inputs[comm.rank])
            assert comm.explain("allreduce", x, op=op).path != "staged", (dtype, op)
            result = memory.to_host(comm.allreduce(x, op))
            assert_same(result, expected(comm, "allreduce", inputs, op=op), f"{op} of {dtype}")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_subnormals_survive_kernels_that_flush_them(comm, pretence, dtype):
    pretence("cupy")
    frameworks.current.ordinal = comm.memory().ordinal
    memory, random = comm.memory("cupy"), np.random.default_rng(1)
    for op, scale in [("sum", 2.0**-128), ("avg", 2.0**-126), ("prod", 2.0 ** (-135 / comm.size))]:
        inputs = list((random.standard_normal((comm.size, 500)) * scale).astype(dtype))
        wanted = expected(comm, "allreduce", inputs, op=op)
        assert ((wanted != 0) & (abs(wanted) < 2.0**-126)).any()
        x = upload(memory, inputs[comm.rank])
        assert_same(memory.to_host(comm.allreduce(x, op)), wanted, op)
        assert str(comm.explain("allreduce", x, op=op)) == (
            "cuda (widened): NCCL exchanges the blocks, and cupy's kernels fold them in float64, "
            "as in float32 they flush subnormals"
        )


def test_it_sends_the_bytes_of_a_ring_in_two_launches(comm, library, monkeypatch):
    memory, size, controls = comm.memory(library), comm.size, comm.controls
    for dtype in ("float32", "bfloat16", "float16"):
        values = everyone(comm, (size * 1000,), dtype)[comm.rank]
        x, share = upload(memory, values), values.nbytes // size
        comm.explain("allreduce", x)  # The trial waits for the device, once.

        def without_waiting(call, x=x):
            with monkeypatch.context() as patch:
                patch.delattr(Device, "wait")
                call(x)

        for call, launches, sent in [
            (comm.allreduce, 2, 2 * (size - 1) * share),
            (comm.reduce_scatter, 1, (size - 1) * share),
            (comm.reduce_scatterv, 1, (size - 1) * share),
            (comm.reduce, 2, (size - 1 + (comm.rank != 0)) * share),
        ]:
            found = costs(comm, controls, lambda call=call: without_waiting(call))
            assert found == [launches, sent, 0], (dtype, call.__name__)


def test_the_vendors_order_widens_half_types_on_the_wire(comm, library):
    values = everyone(comm, (comm.size * 1000,), "bfloat16")[comm.rank]
    x = upload(comm.memory(library), values)
    with comm.dup(device_order=" Vendor") as ring:
        assert ring.explain("reduce_scatter", x).path == "widened"
        widened = costs(ring, comm.controls, lambda: ring.reduce_scatter(x))[1]
    assert widened == 2 * costs(comm, comm.controls, lambda: comm.reduce_scatter(x))[1]


def test_long_arrays_go_in_bounded_chunks(comm, library, monkeypatch):
    monkeypatch.setenv("MPICOLL_CHUNK_BYTES", "960")
    memory, inputs = comm.memory(library), everyone(comm, (comm.size, 301), "float64")
    with comm.dup() as ring:
        for name in ("allreduce", "reduce", "reduce_scatter"):
            result = getattr(ring, name)(upload(memory, inputs[comm.rank]), "avg", async_op=True)
            if (wanted := expected(comm, name, inputs, op="avg")) is not None:
                assert_same(memory.to_host(result.wait()), wanted, name)
        x = upload(memory, inputs[comm.rank])
        launches = costs(ring, comm.controls, lambda: ring.allreduce(x, out=x))[0]
    assert launches == 2 * -(-inputs[0].nbytes // 960)
    assert_same(memory.to_host(x), expected(comm, "allreduce", inputs))


def test_ranks_with_and_without_kernels_agree(comm, library):
    memory = comm.memory(library if comm.rank else None)
    inputs = everyone(comm, (77,), "float64")
    x = upload(memory, inputs[comm.rank])
    assert comm.explain("allreduce", x).path == ("native" if comm.rank else "staged")
    assert_same(memory.to_host(comm.allreduce(x)), expected(comm, "allreduce", inputs))


def fused(left, right):
    """Leaves a product unrounded for the step after it."""
    return frameworks.kernel(lambda a, b: a.astype("f8") * b)(left, right)


def flushing(left, right):
    def add(a, b):
        return np.where(abs(total := a + b) < np.finfo(total.dtype).tiny, 0, total)

    return frameworks.kernel(add)(left, right)


def missing(left, right):
    raise NotImplementedError("no such\nkernel")


@pytest.mark.parametrize(
    ("method", "kernel", "dtype", "op", "fault"),
    [
        ("__mul__", fused, "complex64", "prod", "fuse or approximate operations"),
        ("__add__", flushing, "float64", "sum", "flush subnormals"),
        ("__or__", missing, "int32", "bor", "fail with NotImplementedError: no such kernel"),
    ],
)
def test_kernels_that_are_not_exact_are_found_out(
    comm, pretence, monkeypatch, request, method, kernel, dtype, op, fault
):
    monkeypatch.setattr(pretence("cupy").ndarray, method, kernel)
    frameworks.current.ordinal = comm.memory().ordinal
    trials.verdict_on.cache_clear()
    request.addfinalizer(trials.verdict_on.cache_clear)
    memory, inputs = comm.memory("cupy"), everyone(comm, (131,), dtype)
    x = upload(memory, inputs[comm.rank])
    assert str(comm.explain("allreduce", x, op=op)) == (
        "cuda (staged): NCCL exchanges the blocks, and the host folds them, as cupy's kernels "
        f"for {dtype} {fault}"
    )
    assert_same(memory.to_host(comm.allreduce(x, op)), expected(comm, "allreduce", inputs, op=op))


def test_a_collective_or_op_that_is_not_known_by_name_is_declined(comm):
    backend, dtype = comm._engine.backends.asked_for, np.dtype(np.float32)
    assert backend.supports(ALLREDUCE, dtype, "sum").path is not None
    for ask in (backend.supports, type(backend).foresee):
        assert ask(replace(ALLREDUCE, name="allmedian"), dtype, "sum").path is None
        assert ask(ALLREDUCE, dtype, "median").path is None


def test_ranks_must_agree_on_a_known_order(comm):
    with pytest.raises(ValueError, match="must be 'exact' or 'vendor'"):
        comm.dup(device_order="fast")
    with pytest.raises(mpicoll.MismatchError, match="device_order"):
        comm.dup(device_order="vendor" if comm.rank else "exact")
