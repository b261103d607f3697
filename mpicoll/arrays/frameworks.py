"""How each framework's CPU tensors are seen as NumPy arrays, and results given back.

No framework is imported here: one that the caller has not imported has made no tensor.
"""

import ctypes
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np

from ..dtypes import BFLOAT16, REDUCIBLE, DType

_FLOAT8 = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_NOT_IN_NUMPY = (BFLOAT16, *(np.dtype(getattr(ml_dtypes, f"float8_{name}")) for name in _FLOAT8))
_CARRIERS: dict[int, DType] = {1: np.dtype(np.int8), 2: np.dtype(np.int16)}
"""By item size, what such a dtype is passed as to a framework that only takes NumPy's own."""


class _Memory(ctypes.c_ubyte * (1 << 47)):  # type: ignore[misc]
    """The memory from some address on, which keeps its `owner` alive."""

    __slots__ = ("owner",)


_memory_at = _Memory.from_address


class Framework:
    """One array library."""

    name: str
    mutable = True
    is_accelerated = False

    def __init__(self) -> None:
        self.module = sys.modules[self.name]

    def on_host(self, tensor: Any) -> bool:
        """Whether `tensor` is in host memory."""
        raise NotImplementedError

    def check(self, tensor: Any) -> Any:
        """`tensor`, on any device, as a plain one. Refuses what a collective would do wrong."""
        raise NotImplementedError

    def view(self, tensor: Any) -> np.ndarray:
        """A host tensor's own memory as an array. Any other tensor is refused."""
        raise NotImplementedError

    def may_be_pending(self, kind: type) -> bool:
        """Whether `view` of such a tensor may have to wait for its values."""
        return hasattr(kind, "trigger_wait")

    def wrap(self, array: np.ndarray) -> Any:
        """A new result as a tensor of this framework, or as it is if that lacks its dtype."""
        raise NotImplementedError

    def will_write(self, tensor: Any) -> None:
        """Have autograd notice that `tensor` changes, in case it saved it for a backward pass."""

    def _require_host(self, tensor: Any) -> None:
        if not self.on_host(tensor):
            place = getattr(tensor, "place", None) or tensor.device  # Paddle's may raise.
            raise TypeError(f"expected a tensor in host memory, got one on {place}")


class _Mutable(Framework):
    """A framework whose tensors are an address with a shape and strides."""

    def __init__(self) -> None:
        super().__init__()
        self.theirs: dict[DType, Any] = {
            dtype: getattr(self.module, dtype.name)
            for dtype in (*REDUCIBLE, *_NOT_IN_NUMPY)
            if hasattr(self.module, dtype.name)
        }
        self.ours: dict[Any, DType] = {theirs: ours for ours, theirs in self.theirs.items()}

    def _strided(self, tensor: Any, strides: Sequence[int]) -> np.ndarray:
        if (dtype := self.ours.get(tensor.dtype)) is None:
            raise TypeError(
                f"NumPy has no dtype for {tensor.dtype}; view the tensor as integers of its size"
            )
        shape = tuple(tensor.shape)
        if 0 in shape:
            return np.empty(shape, dtype)
        strides = [stride * dtype.itemsize for stride in strides]
        axes = list(zip(shape, strides, strict=True))
        behind = sum((1 - length) * stride for length, stride in axes if stride < 0)
        memory = _memory_at(tensor.data_ptr() - behind)
        memory.owner = tensor
        array = np.ndarray(shape, dtype, memory, behind, strides)
        # An expanded tensor has one place for many elements.
        array.flags.writeable = not any(length > 1 and stride == 0 for length, stride in axes)
        return array


class Torch(_Mutable):
    """`tensor.numpy()` is not used: it takes no bfloat16, and forbids resizing for ever after."""

    name = "torch"

    def __init__(self) -> None:
        super().__init__()
        torch = self.module
        self._from_numpy, self._from_buffer = torch.from_numpy, torch.frombuffer
        vars(self)["will_write"] = torch.autograd.graph.increment_version
        self._unpack_dual = torch.autograd.forward_ad.unpack_dual
        self._plain_types = (torch.Tensor, torch.nn.Parameter)
        self._in_numpy = frozenset(self.theirs).difference(_NOT_IN_NUMPY)

    def on_host(self, tensor: Any) -> bool:
        return bool(tensor.is_cpu or tensor.is_meta)

    def check(self, tensor: Any) -> Any:
        if tensor.grad_fn is not None or self._unpack_dual(tensor).tangent is not None:
            raise ValueError(
                "the tensor is part of an autograd graph, or has a tangent; use the "
                "differentiable calls in mpicoll.torch, or pass tensor.detach()"
            )
        return self._dense(tensor)

    def view(self, tensor: Any) -> np.ndarray:
        return self.memory_of(self.check(tensor))

    def plain(self, tensor: Any) -> np.ndarray | None:
        """The memory of an ordinary contiguous tensor as one row, or None for any other."""
        with suppress(TypeError, ValueError, RuntimeError):
            if type(tensor) in self._plain_types and tensor.is_contiguous():
                array = self.memory_of(tensor)
                return array.reshape(-1) if array.flags.writeable else None
        return None

    def memory_of(self, tensor: Any) -> np.ndarray:
        """As `view`, whether or not `tensor` is part of an autograd graph."""
        tensor = self._dense(tensor)
        self._require_host(tensor)
        if tensor.is_conj() or tensor.is_neg():
            # Its memory does not hold its values.
            array = self.memory_of(tensor.resolve_conj().resolve_neg())
            array.flags.writeable = False
            return array
        return self._strided(tensor, tensor.stride())

    def wrap(self, array: np.ndarray) -> Any:
        if array.dtype in self._in_numpy:
            return self._from_numpy(array)
        if (dtype := self.theirs.get(array.dtype)) is None:
            return array
        if array.ndim == 1 and len(array):
            return self._from_buffer(array, dtype=dtype)
        return self._from_numpy(array.view(_CARRIERS[array.itemsize])).view(dtype)

    def _dense(self, tensor: Any) -> Any:
        kind = type(tensor)
        if hasattr(kind, "trigger_wait"):  # What DTensor.full_tensor() gives.
            return self._dense(tensor.trigger_wait())
        if kind.__torch_dispatch__ is not self.module.Tensor.__torch_dispatch__:
            advice = "; pass its .to_local()" if hasattr(kind, "to_local") else ""
            raise TypeError(f"a {kind.__name__} has no memory of its own{advice}")
        if tensor.is_nested or tensor.layout is not self.module.strided:
            found = "nested" if tensor.is_nested else tensor.layout
            raise TypeError(f"only dense tensors can be sent, and this one is {found}")
        if tensor.is_meta:
            raise TypeError("a tensor on the meta device has no values")
        if tensor.numel() and not tensor.untyped_storage().data_ptr():
            raise ValueError("the tensor's storage has been freed")
        return tensor.detach() if tensor.requires_grad else tensor


class Paddle(_Mutable):
    name = "paddle"

    def on_host(self, tensor: Any) -> bool:
        return bool(tensor.place.is_cpu_place())

    def check(self, tensor: Any) -> Any:
        if not (tensor.stop_gradient or tensor.is_leaf):
            raise ValueError(
                "the tensor is part of an autograd graph; use the differentiable calls in "
                "mpicoll.paddle, or pass tensor.detach()"
            )
        if not tensor.is_dense():
            raise TypeError("only dense tensors can be sent, and this one is sparse or sharded")
        if not tensor._is_initialized() and 0 not in tensor.shape:
            raise ValueError("the tensor has no storage")
        return tensor

    def view(self, tensor: Any) -> np.ndarray:
        self._require_host(tensor)
        # In-place operators give a tensor other memory, so the owner is a second handle on it.
        return self._strided(self.check(tensor).detach(), tensor.strides)

    def wrap(self, array: np.ndarray) -> Any:
        # Paddle would read uint16 as bfloat16.
        if (dtype := self.theirs.get(array.dtype)) is None or array.dtype == np.uint16:
            return array
        if array.dtype not in _NOT_IN_NUMPY and array.dtype.char not in "ILQ":
            return self._sharing(array)
        carrier = self._sharing(array.reshape(-1).view(f"i{array.itemsize}"))
        return carrier.view(dtype).reshape(array.shape)

    def _sharing(self, array: np.ndarray) -> Any:
        # Not from_dlpack, which waits with the GIL for a lock that Paddle's threads hold while
        # they wait for the GIL to free such a tensor.
        return self.module.Tensor(array, place=self.module.CPUPlace(), zero_copy=True)

    def will_write(self, tensor: Any) -> None:
        tensor._bump_inplace_version()


class Jax(Framework):
    name = "jax"
    mutable = False

    def on_host(self, tensor: Any) -> bool:
        return all(device.platform == "cpu" for device in self.check(tensor).devices())

    def check(self, tensor: Any) -> Any:
        if isinstance(tensor, self.module.core.Tracer):
            raise TypeError(
                "the array is being traced by jit, grad or vmap; use the calls in mpicoll.jax"
            )
        return tensor

    def view(self, tensor: Any) -> np.ndarray:
        self._require_host(tensor)
        return np.asarray(tensor)

    def may_be_pending(self, kind: type) -> bool:
        return True

    def wrap(self, array: np.ndarray) -> Any:
        jax = self.module
        if array.dtype not in REDUCIBLE and array.dtype.type.__module__ != ml_dtypes.__name__:
            return array
        # Left uncommitted where it can be, so that it combines with arrays on any device.
        device = None if jax.default_backend() == "cpu" else jax.devices("cpu")[0]
        if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
            return jax.device_put(array, device)
        with jax.enable_x64(True):  # JAX would drop half of each element's bits.
            return jax.device_put(array, device)


_BY_PACKAGE: dict[str, type[Framework]] = {"torch": Torch, "paddle": Paddle, "jax": Jax}
known: dict[type, Framework | None] = {}
"""The framework of each type seen so far."""


def framework_of(value: object) -> Framework | None:
    """The framework whose tensor `value` is, if any."""
    kind = type(value)
    if kind not in known:
        packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
        found = next((_BY_PACKAGE[name] for name in packages if name in _BY_PACKAGE), None)
        known[kind] = found() if found and hasattr(kind, "__dlpack__") else None
    return known[kind]
