"""The real PyTorch with the stand-in MLU as its PrivateUse1 device. It cannot be undone.

Its tensors, storages, views and dispatcher are PyTorch's own. A kernel waits for the current stream
and then runs on the CPU. As in Cambricon's torch_mlu 2.4, 64-bit floats are kept in 32 bits, and
the device takes no DLPack.
"""

from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_map_only

from mpicoll.kernels.device import dlpack
from tests.standins import frameworks
from tests.standins.frameworks import Stream, current

_EXTENSION_DEVICE = 12
_STORED = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_VIEWS = {"as_strided", "view", "_reshape_alias", "set_"}
"""Their CPU kernels touch no data."""
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class _Module(backend_registration._DummyBackendModule):
    ExternalStream = Stream

    def current_stream(self, ordinal):
        return Stream(current.stream)

    def default_stream(self, ordinal):
        return Stream(0)

    def stream(self, stream):
        return stream


def _empty(model, device):
    current.ordinal = device.index
    address, memory = frameworks.allocate(max(model.untyped_storage().nbytes(), 16))
    layout = {"shape": memory.shape, "strides": (1,), "dtype": np.dtype(np.uint8)}
    array = SimpleNamespace(address=address, memory=memory, **layout)
    flat = torch._C._from_dlpack(dlpack.export(array, (_EXTENSION_DEVICE, device.index)))
    return flat.view(model.dtype).as_strided(model.shape, model.stride())


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    storage = tensor.untyped_storage()
    flat = torch.from_numpy(frameworks.bytes_at(storage.data_ptr(), storage.nbytes()))
    typed = flat.view(_STORED.get(tensor.dtype, tensor.dtype))
    return typed.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _run(op, *arguments, **options):
    name = op.overloadpacket.__name__
    if name in _VIEWS:
        return op.redispatch(_CPU, *arguments, **options)
    if name in ("empty", "empty_strided"):
        return _empty(op(*arguments, **options | {"device": "meta"}), options["device"])
    frameworks.drain()
    if name == "_copy_from":
        _on_host(arguments[1]).copy_(_on_host(arguments[0]))
        return arguments[1]
    originals = {}

    def lent(tensor):
        originals[id(alias := _on_host(tensor))] = tensor
        return alias

    arguments, options = tree_map_only(torch.Tensor, lent, (arguments, options))
    if id(result := op(*arguments, **options)) in originals:
        return originals[id(result)]
    device = next(each.device for each in originals.values() if not each.is_cpu)
    _on_host(placed := _empty(result.contiguous(), device)).copy_(result)
    return placed


@cache
def install():
    frameworks.gpu.vendor = "mlu"
    backend_registration._setup_privateuseone_for_python_backend("mlu", _Module())
    del torch.from_dlpack
    (kernels := torch.library.Library("_", "IMPL")).fallback(_run, "PrivateUse1")
    return kernels
