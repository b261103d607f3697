"""Tensors of PyTorch, Paddle and JAX in the communicator's calls."""

import gc
import tracemalloc
import warnings
import weakref

import ml_dtypes
import numpy as np
import pytest

import mpicoll
from mpicoll import dtypes

pytestmark = pytest.mark.ranks(2)

BFLOAT16, FLOAT8 = dtypes.BFLOAT16, np.dtype(ml_dtypes.float8_e4m3fn)
REPEATS = 3  # The third of equal calls takes the fast path.


class Torch:
    def __init__(self):
        self.module = pytest.importorskip("torch")
        self.kind = self.module.Tensor
        self.dtypes = [*dtypes.REDUCIBLE, FLOAT8]

    def make(self, array):
        exact = array.astype(np.float32) if array.dtype in (BFLOAT16, FLOAT8) else array
        return self.module.tensor(exact).to(getattr(self.module, array.dtype.name))

    def parameter(self, array):
        return self.module.nn.Parameter(self.make(array))

    def dtype_name(self, tensor):
        return str(tensor.dtype).rpartition(".")[2]

    def values(self, tensor):
        return tensor.tolist()


class Paddle(Torch):
    def __init__(self):
        with warnings.catch_warnings(action="ignore"):
            self.module = pytest.importorskip("paddle")
        self.kind = self.module.Tensor
        self.dtypes = [d for d in dtypes.REDUCIBLE if d.kind != "u" or d.itemsize == 1] + [FLOAT8]

    def make(self, array):
        if array.dtype in (BFLOAT16, FLOAT8):
            return self.module.to_tensor(array.astype(np.float32)).astype(array.dtype.name)
        return self.module.to_tensor(array)

    def parameter(self, array):
        parameter = self.module.create_parameter(array.shape, array.dtype.name)
        parameter.set_value(array)
        return parameter

    def values(self, tensor):
        narrow = self.dtype_name(tensor) in (BFLOAT16.name, FLOAT8.name)
        return (tensor.astype("float32") if narrow else tensor).tolist()


class Jax(Torch):
    def __init__(self):
        self.module = pytest.importorskip("jax")
        self.kind = self.module.Array
        self.dtypes = [*dtypes.REDUCIBLE, FLOAT8]

    def make(self, array):
        with self.module.enable_x64(True):
            return self.module.device_put(array.copy())


@pytest.fixture(scope="module", params=[Torch, Paddle, Jax])
def library(request):
    return request.param()


@pytest.fixture(scope="module", params=[Torch, Paddle])
def mutable(request):
    return request.param()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def own(comm, shape, dtype=np.float32):
    count = int(np.prod(shape))
    return ((np.arange(count) % 7 + 2 * comm.rank).reshape(shape)).astype(dtype)


def assert_same(library, tensor, expected):
    if expected is None:
        assert tensor is None
        return
    assert isinstance(tensor, library.kind)
    assert library.dtype_name(tensor) == expected.dtype.name
    assert tuple(tensor.shape) == expected.shape
    assert library.values(tensor) == expected.tolist()


def calls(comm):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size

    def send_then_recv(x, out=None):
        comm.send(x, after)
        return comm.recv(before, out=out, like=x)

    def from_root(call):
        return lambda x, **out: call(None if comm.rank else x, like=x, **out)

    return [
        *(comm.allreduce, comm.reduce, comm.reduce_scatter, comm.broadcast, comm.allgather),
        *(comm.gather, comm.scatter, comm.alltoall, comm.allgatherv, comm.gatherv, comm.scatterv),
        *map(from_root, (comm.broadcast, comm.scatter, comm.scatterv)),
        lambda x, **out: comm.alltoallv(x, [2] * comm.size, **out),
        lambda x, **out: comm.allgather(x, axis=1, **out),
        lambda x, **out: comm.sendrecv(x, after, before, **out),
        lambda x, **out: comm.sendrecv(x, after, before, async_op=True, **out).wait(),
        lambda x, **out: comm.allreduce(x, async_op=True, **out).wait(),
        lambda x, out=None: comm.allreduce_many([x, x], out=out if out is None else [out] * 2)[1],
        send_then_recv,
    ]


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_every_call_gives_the_callers_type(comm, library, dtype):
    array = own(comm, (2 * comm.size, 3), dtype)
    x = library.make(array)
    for call in calls(comm):
        expected = call(array)
        for _ in range(REPEATS):
            assert_same(library, call(x), expected)
    assert_same(library, x, array)


def test_every_call_fills_a_tensor_given_as_out(comm, mutable):
    array = own(comm, (2 * comm.size, 3))
    for call in calls(comm):
        expected = call(array)
        for x in [mutable.make(array)] * REPEATS + [array]:
            out = None if expected is None else mutable.make(np.zeros_like(expected))
            assert call(x, out=out) is out
            assert_same(mutable, out, expected)


def test_every_dtype_and_odd_shape(world, library):
    for dtype in library.dtypes:
        array = own(world, (2, 3), dtype)
        assert_same(library, world.allgather(library.make(array)), world.allgather(array))
    for dtype in (np.float32, BFLOAT16):
        for array in (own(world, (0, 3), dtype), np.array(world.rank + 1, dtype)):
            assert_same(library, world.allreduce(library.make(array)), world.allreduce(array))


def test_strided_views_are_read_and_written_in_place(comm, mutable):
    views = [lambda t: t[:, 1], lambda t: t.T, lambda t: t[1:, ::2], lambda t: t[2:]]
    if isinstance(mutable, Paddle):
        views.append(lambda t: t[::-1])
    for view in views:
        for dtype in (np.float32, BFLOAT16) * REPEATS:
            array = own(comm, (4, 6), dtype)
            tensor = mutable.make(array)
            for whole in (array, tensor):
                comm.allreduce(part := view(whole), out=part)
            assert_same(mutable, tensor, array)


def test_a_large_tensor_is_not_copied(comm, library):
    x, out = library.make(own(comm, 1 << 23)), np.empty(1 << 23, np.float32)
    comm.broadcast(x, out=out)
    tracemalloc.start()
    comm.broadcast(x, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes / 2
    assert np.shares_memory(*(mpicoll.arrays.adopt(x).data for _ in range(2)))


def test_ranks_may_use_different_frameworks(comm, library):
    array = own(comm, 5)
    result = comm.allreduce(library.make(array) if comm.rank else array)
    assert result.tolist() == comm.allreduce(array).tolist()


def test_parameters_are_taken_and_graphs_refused(comm, mutable):
    array = own(comm, (2, 3))
    for _ in range(REPEATS):
        parameter = mutable.parameter(array)
        comm.broadcast(parameter, out=parameter)
        assert_same(mutable, parameter, comm.broadcast(array))
    with pytest.raises(mpicoll.PeerError if comm.rank else ValueError, match="autograd graph"):
        comm.broadcast(parameter if comm.rank else parameter * 2, out=parameter)


def test_overwriting_what_autograd_saved_is_noticed(comm, mutable):
    for _ in range(REPEATS):
        weight, saved = mutable.parameter(own(comm, 3)), mutable.make(own(comm, 3))
        loss = (weight * saved).sum()
        comm.allreduce(saved, out=saved)
        with pytest.raises(RuntimeError, match=r"in-?place|inplace_version"):
            loss.backward()


def test_work_and_results_keep_their_memory(comm, library):
    work = comm.sendrecv(library.make(own(comm, 1 << 16)), comm.rank, comm.rank, async_op=True)
    gc.collect()
    library.make(np.zeros(1 << 16, np.float32))
    result = work.wait()
    del work
    gc.collect()
    np.zeros(1 << 16, np.float32).fill(-1)
    assert_same(library, result, own(comm, 1 << 16))


def test_a_received_dtype_is_never_changed(world, library):
    like = library.make(np.zeros(1, np.float32))
    for array in (np.array([1 + 2.0**-40]), np.array([1 << 40]), np.array([513], np.uint32)):
        result = world.broadcast(None if world.rank else array, like=like)
        assert library.dtype_name(result) == array.dtype.name
        assert mpicoll.arrays.adopt(result).data.tolist() == array.tolist()


def test_a_dtype_that_the_framework_lacks_stays_numpy(world, library):
    like = library.make(np.zeros(1, np.float32))
    for array in [np.array([b"text"])] + [np.array([513], np.uint16)] * isinstance(library, Paddle):
        result = world.broadcast(array, like=like)
        assert isinstance(result, np.ndarray) and result.tolist() == array.tolist()


def test_jax_arrays_are_never_written(comm):
    jax = Jax()
    x = jax.make(own(comm, 4))
    for _ in range(REPEATS):
        comm.allreduce(array := own(comm, 4), out=array)
    with pytest.raises(TypeError, match="immutable"):
        comm.allreduce(x, out=x)
    with pytest.raises(TypeError, match="immutable"):
        comm.recv(comm.rank, out=x)
    assert_same(jax, x, own(comm, 4))
    with pytest.raises(TypeError, match="traced by jit"):
        jax.module.jit(comm.allreduce)(x)


@pytest.mark.parametrize("part", [np.s_[:], np.s_[4:], np.s_[1::2]], ids=str)
def test_torch_storage_stays_resizable(comm, torch, part):
    x = torch.ones(8)[part]
    for _ in range(REPEATS):
        comm.allreduce(x, out=x)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage has been freed"):
        comm.allreduce(x)


def test_torch_views_of_one_address_are_told_apart_and_not_kept_alive(comm, torch):
    whole = torch.arange(9.0).reshape(3, 3) * (comm.rank + 1)
    total = torch.arange(9.0).reshape(3, 3) * sum(range(comm.size + 1))
    for _ in range(REPEATS):
        for view in (lambda x: x[0], lambda x: x[:, 0], lambda x: x.diagonal(), lambda x: x.T):
            x = view(whole)
            assert torch.equal(comm.allreduce(x), view(total))
    alive = weakref.ref(x)
    del x
    assert alive() is None


def test_torch_tensors_whose_memory_is_not_their_values(comm, torch):
    numbers = torch.tensor([1 + 2j]) * (comm.rank + 1)
    total = sum(range(comm.size + 1))
    expanded = torch.tensor([comm.rank + 1.0]).expand(3)
    for _ in range(REPEATS):
        assert comm.allreduce(numbers.conj()).tolist() == [total * (1 - 2j)]
        assert comm.allreduce(numbers.conj().imag).tolist() == [total * -2]
        assert comm.allreduce(expanded).tolist() == [total] * 3
    for x in (numbers.conj(), expanded):
        with pytest.raises(ValueError, match="read-only"):
            comm.allreduce(x, out=x)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torch_tensors_without_plain_memory_are_refused(comm, torch):
    refused = {
        "sparse_coo": torch.eye(2).to_sparse(),
        "sparse_csr": torch.eye(2).to_sparse_csr(),
        "nested": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        "meta device": torch.empty(2, device="meta"),
        "no dtype for torch.complex32": torch.empty(2, dtype=torch.complex32),
    }
    for cause, x in refused.items():
        with pytest.raises(TypeError, match=cause):
            comm.allreduce(x)
