"""How each framework's CPU tensors are seen as NumPy arrays, and results given back.

No framework is imported here: one that the caller has not imported has made no tensor.
"""

import sys
from typing import Any

import numpy as np

from .dtypes import BFLOAT16


class Framework:
    """One array library."""

    mutable = True

    def on_host(self, tensor: Any) -> bool:
        """Whether `tensor` is in host memory."""
        raise NotImplementedError

    def view(self, tensor: Any) -> np.ndarray:
        """A host tensor's own memory as an array."""
        raise NotImplementedError

    def wrap(self, array: np.ndarray) -> Any:
        """A new result as a tensor of this framework."""
        raise NotImplementedError


class Torch(Framework):
    def __init__(self) -> None:
        self._torch = sys.modules["torch"]

    def on_host(self, tensor: Any) -> bool:
        return bool(tensor.is_cpu)

    def view(self, tensor: Any) -> np.ndarray:
        if tensor.requires_grad:
            if tensor.grad_fn is not None:
                raise ValueError(
                    "the tensor is part of an autograd graph; use the differentiable calls in "
                    "mpicoll.torch, or pass tensor.detach()"
                )
            tensor = tensor.detach()
        if tensor.dtype is self._torch.bfloat16:
            return np.asarray(tensor.view(self._torch.int16).numpy().view(BFLOAT16))
        return np.asarray(tensor.numpy())

    def wrap(self, array: np.ndarray) -> Any:
        if array.dtype == BFLOAT16:
            return self._torch.from_numpy(array.view(np.int16)).view(self._torch.bfloat16)
        return self._torch.from_numpy(array)


_BY_PACKAGE: dict[str, type[Framework]] = {"torch": Torch}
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
