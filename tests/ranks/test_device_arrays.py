"""Device arrays in and out, and the choice of backend and device. On the stand-in GPU."""

import sys
from types import ModuleType

import numpy as np
import pytest

import mpicoll
from mpicoll.conformance.inputs import values
from mpicoll.kernels.device.adoption import memory_of
from mpicoll.kernels.device.array import DeviceArray
from mpicoll.kernels.device.libraries import own
from tests.ranks.checks import assert_same, everyone, expected
from tests.standins import frameworks
from tests.standins.fixtures import cuda_comm, library, pretence  # noqa: F401

# ruff: noqa: F811


@pytest.fixture
def comm(cuda_comm):
    return cuda_comm


def upload(memory, array):
    """`array` as a tensor of the memory's library."""
    return memory.view(memory.from_host(array), array.shape, array.dtype, 0, array.strides)


def on(comm, ordinal):
    return memory_of(own("cuda", ordinal), comm.memory().device.binding)


class ByDLPack:
    __module__ = "strangearrays.core"

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class ByInterface:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


def test_auto_picks_the_backend_from_the_array(comm):
    memory, inputs = comm.memory(), everyone(comm, (3, 4), "int32")
    with comm.dup(backend="auto") as ring:
        x = memory.from_host(inputs[ring.rank])
        assert "the first call on cuda" in ring.explain("allreduce", x).reason
        assert_same(memory.to_host(ring.allreduce(x)), expected(ring, "allreduce", inputs))
        assert str(ring.explain("allreduce", x)) == "cuda (native): NCCL reduces int32"
        assert_same(ring.allreduce(inputs[ring.rank]), expected(ring, "allreduce", inputs))
        assert ring.explain("allreduce", inputs[0]).backend == ring.backend


def test_the_device_follows_the_local_rank_unless_the_array_says_otherwise(comm):
    assert comm.memory().ordinal == comm.local_rank
    inputs = everyone(comm, (7,), "int64")
    with comm.split(0, key=-comm.rank) as ring:
        assert ring.memory().ordinal == comm.local_rank
        for ordinal in (
            7 - comm.rank,
            comm.rank,
            7 if comm.rank == 0 else comm.rank,
            7 - comm.rank,
        ):
            result = ring.allreduce(on(comm, ordinal).from_host(inputs[comm.rank]))
            assert result.memory.ordinal == ordinal
            assert_same(result.memory.to_host(result), expected(comm, "allreduce", inputs))
            assert result.memory.device.binding.current_device() == 0


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("disguised", [False, True])
def test_ranks_that_share_a_gpu(comm, monkeypatch, disguised):
    if len(set(comm.hosts)) == comm.size:
        pytest.skip("no two ranks share a host")
    if disguised:
        monkeypatch.setenv("NCCL_HOSTID", f"host-{comm.rank}")
    memory, inputs = on(comm, 0), everyone(comm, (comm.size, 5), "int32")
    with comm.dup(backend="auto") as ring:
        for name in ("allreduce", "alltoall", "allgatherv"):
            x = memory.from_host(inputs[ring.rank])
            assert_same(memory.to_host(getattr(ring, name)(x)), expected(ring, name, inputs))
            choice = ring.explain(name, x)
            assert choice.path == ("native" if disguised else "staged")
            assert ("share one device" in choice.reason) != disguised
        ring.barrier()


def test_results_come_back_in_the_callers_type(comm, library):
    memory = comm.memory(library)
    inputs = everyone(comm, (4, comm.size), "int16")
    x = upload(memory, inputs[comm.rank])
    results = {
        "allreduce": comm.allreduce(x),
        "allgatherv": comm.allgatherv(x, async_op=True).wait(),
        "broadcast": comm.broadcast(x if comm.rank == 0 else None, like=x),
    }
    for name, result in results.items():
        assert type(result) is type(x)
        assert_same(memory.to_host(result), expected(comm, name, inputs), name)
    joined = memory.to_host(comm.allgather(x, axis=1))
    assert_same(joined, expected(comm, "allgather", inputs, axis=1))
    assert type(comm.sendrecv(x, comm.rank, comm.rank)) is type(x)
    assert comm.allreduce(x, out=x) is x


def test_widening_uses_the_librarys_kernels_and_not_the_host(comm, library):
    memory, ring = comm.memory(library), comm.dup(device_order="vendor")
    for dtype, op in [("float16", "max"), ("float64", "min"), ("uint16", "prod"), ("bool", "bxor")]:
        inputs = everyone(comm, (300,), dtype)
        x, before = upload(memory, inputs[comm.rank]), comm.controls.calls("cudaMemcpyAsync")
        result = ring.allreduce(x, op)
        assert comm.controls.calls("cudaMemcpyAsync") == before
        found, wanted = memory.to_host(result), expected(comm, "allreduce", inputs, op=op)
        assert_same(found == found, wanted == wanted)
        assert_same(found[wanted == wanted], wanted[wanted == wanted], dtype)
    ring.close()


def test_take_uses_the_librarys_kernels(comm, library):
    memory, table = comm.memory(library), values((9, 3), "float32", 0)
    result = memory.take(memory.from_host(table), np.array([8, -1, 2]))
    assert_same(memory.to_host(result), np.stack([table[8], np.zeros(3, "f4"), table[2]]))


def test_a_call_with_no_input_returns_numpy(comm):
    sent = values((2, 3), "float32", 0)
    result = comm.broadcast(comm.memory().from_host(sent) if comm.rank == 0 else None)
    assert type(result) is (DeviceArray if comm.rank == 0 else np.ndarray)
    assert_same(comm.memory().to_host(result), sent)


def test_any_producer_of_dlpack_gets_its_own_type_back(comm, monkeypatch):
    package = ModuleType("strangearrays")
    package.from_dlpack = lambda array: ("converted", array)
    monkeypatch.setitem(sys.modules, "strangearrays", package)
    memory, inputs = comm.memory(), everyone(comm, (4, 6), "bfloat16")
    label, result = comm.allgather(ByDLPack(memory.from_host(inputs[comm.rank])[:, ::2]))
    assert label == "converted"
    assert comm.controls.backlog(memory) == 0  # Its streams are unknown, so it gets finished work.
    assert_same(memory.to_host(result), expected(comm, "allgather", [x[:, ::2] for x in inputs]))


def test_a_dlpack_array_without_dimensions(comm):
    x = comm.memory().from_host(np.array(comm.rank + 1))
    assert comm.memory().to_host(comm.allreduce(ByDLPack(x), "max")).tolist() == comm.size


def test_a_dtype_that_the_library_lacks_stays_a_device_array(comm, library):
    memory, sent = comm.memory(library), np.arange(3).astype("datetime64[s]")
    x = memory.from_host(sent) if comm.rank == 0 else None
    result = comm.broadcast(x, like=upload(memory, np.ones(1)))
    assert type(result) is DeviceArray
    assert_same(memory.to_host(result), sent)


def test_the_cuda_array_interface_and_its_stream(comm, library):
    inputs = everyone(comm, (50,), "uint32")
    with frameworks.Stream():
        producer = comm.memory(library)
        x = ByInterface(producer.from_host(inputs[comm.rank]))
    assert x.__cuda_array_interface__["stream"] == producer.stream
    assert comm.allreduce(x, "max", out=x) is x
    assert_same(producer.to_host(x.array), expected(comm, "allreduce", inputs, op="max"))


def test_many_arrays_are_fused(comm):
    memory, shapes = comm.memory(), [(3,), (2, 5), (0,), (), (300_000,), (4, 4)]
    inputs = [everyone(comm, shape, "int32", seed) for seed, shape in enumerate(shapes)]
    xs = [memory.from_host(each[comm.rank]) for each in inputs]
    xs[1] = memory.from_host(inputs[1][comm.rank].T).transpose()
    xs[5] = inputs[5][comm.rank].copy()
    before = comm.controls.calls("ncclAllReduce")
    fresh = comm.allreduce_many(xs)
    assert comm.controls.calls("ncclAllReduce") - before == 2
    in_place = comm.allreduce_many(xs, out=xs, async_op=True).wait()
    for each, *results in zip(inputs, fresh, in_place, strict=True):
        for result in results:
            assert_same(memory.to_host(result), expected(comm, "allreduce", each))


@pytest.mark.mpi(min_size=2)
def test_ranks_that_disagree_raise_before_any_vendor_call(comm):
    memory = comm.memory()
    out, before = memory.from_host(np.full(8, 7, np.float32)), comm.controls.calls("launches")
    x = memory.from_host(np.ones(8, np.float32))
    with pytest.raises(mpicoll.MismatchError, match=r"float32 \(8,\) on cuda"):
        comm.allreduce(x, out=out) if comm.rank else comm.allreduce(np.ones(8, np.float32))
    with pytest.raises(mpicoll.MismatchError, match="op='max'"):
        comm.allreduce(x, "sum" if comm.rank else "max", out=out)
    with pytest.raises(mpicoll.PeerError if comm.rank else ValueError, match="out has shape"):
        comm.allreduce(x, out=out if comm.rank else out[:3])
    assert comm.controls.calls("launches") == before
    assert memory.to_host(out).tolist() == [7] * 8
    assert memory.to_host(comm.allreduce(x)).tolist() == [comm.size] * 8


def test_bad_device_arguments_are_refused(comm):
    memory = comm.memory()
    x = memory.from_host(np.ones(4, np.float32))
    expanded = memory.view(x, (4,), x.dtype, 0, (0,))
    for out, message in [
        (np.ones(4, np.float32), "out is on cpu, but x is on cuda"),
        (on(comm, 7).from_host(np.ones(4, np.float32)), "the result is to be on cuda:7"),
        (ByInterface(x, data=(x.address, True)), "read-only"),
        (expanded, "read-only"),
    ]:
        with pytest.raises(ValueError, match=message):
            comm.allreduce(x, out=out)
    with pytest.raises(TypeError, match="masked"):
        comm.allreduce(ByInterface(x, mask=x))
    with pytest.raises(ValueError, match="expected one device"):
        comm.allreduce_many([x, on(comm, 7).from_host(np.ones(1))])
    metal = ByDLPack(x)
    metal.__dlpack_device__ = lambda: (8, 0)
    with pytest.raises(mpicoll.UnavailableError, match=r"no backend takes .* device type 8"):
        comm.allreduce(metal)
    with pytest.raises(TypeError, match="not in host memory"):
        np.asarray(x)


def test_a_tensor_in_an_autograd_graph_is_refused(comm, pretence):
    pretence("torch")
    leaf = upload(comm.memory("torch"), np.ones(3, np.float32)).requires_grad_()
    with pytest.raises(ValueError, match=r"mpicoll\.torch"):
        comm.allreduce(leaf.view(3, 1))
    assert comm.memory("torch").to_host(comm.allreduce(leaf)).tolist() == [comm.size] * 3


@pytest.mark.parametrize("function", ["ncclGetUniqueId", "ncclCommInitRankConfig"])
def test_a_library_that_fails_on_one_rank_is_unavailable_on_all(comm, function):
    comm.controls.sabotage(function, comm.rank == 0)
    try:
        with pytest.raises(
            mpicoll.UnavailableError, match=f"'cuda' cannot start: {function} failed"
        ):
            comm.dup()
    finally:
        comm.controls.sabotage(function, False)
    comm.barrier()


def test_locations_and_exact_sums_of_device_arrays_are_those_of_host_arrays(comm, world):
    memory, x = comm.memory(), values((5, 3), "float32", comm.rank, edges=False)
    on_device = memory.from_host(x)
    for found, wanted in zip(comm.minloc(on_device), world.minloc(x), strict=True):
        assert_same(memory.to_host(found), wanted)
    assert_same(memory.to_host(comm.exact_sum(on_device, 0)), world.exact_sum(x, 0))
