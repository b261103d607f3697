"""Whatever the caller passes as a device array, as an Operand."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ...arrays import Operand
from ...arrays.frameworks import framework_of
from ...dtypes import BFLOAT16
from ...errors import MpicollError, UnavailableError
from . import dlpack, libraries
from .array import DeviceArray
from .binding import DEFAULT_STREAM, Binding
from .dlpack import ArrayDescription
from .known_libraries import library_of
from .libraries import ArrayLibrary
from .memory import DeviceMemory
from .runtime import device_of

Vendors = Callable[[str | None], Iterable[type[Binding]]]
"""The vendor of a device type, or with None all vendors."""


class CaptureError(MpicollError):
    def __init__(self, memory: DeviceMemory) -> None:
        super().__init__(
            f"the current stream on {memory.device} is capturing a graph, whose replays would "
            "skip the ranks' agreement on the host; make the call outside the capture"
        )
        self.memory = memory


def memory_of(library: ArrayLibrary, binding: Binding) -> DeviceMemory:
    library.device = device_of(binding, library.ordinal)
    return DeviceMemory(library)


def adopt(value: Any, vendors: Vendors) -> Operand:
    """View `value`, and order the stream that will read it after whatever makes it."""
    if type(value) is DeviceArray:
        _refuse_capture(memory := value.memory.now())
        array = value.at(0, value.shape, value.dtype, value.strides)
        array.memory = memory
    elif (library := library_of(value)) is not None:
        if library.device is None:
            memory_of(library, _vendor_for(vendors(library.kind), library.kind))
        _refuse_capture(memory := DeviceMemory(library))
        if memory.scope is None:
            array = DeviceArray(memory, *library.describe(value))
        else:
            with memory.device, library.using(memory.stream):
                array = DeviceArray(memory, *library.describe(value))
    else:
        array = _adopt_foreign(value, vendors)
        _refuse_capture(memory := array.memory)
    if memory.scope is not None:
        memory.scope.kept.append(array)
    if not array.is_dense and any(
        length > 1 and not stride for length, stride in zip(array.shape, array.strides, strict=True)
    ):
        array.writeable = False  # An expanded tensor has one place for many elements.
    mutable = not memory.library.foreign or getattr(framework_of(value), "mutable", True)
    return Operand(array, memory.library.kind, memory.library.wrap, writable=mutable, memory=memory)


def _refuse_capture(memory: DeviceMemory) -> None:
    capture_state = memory.device.binding.capture_state
    if memory.scope is not None:
        if memory.scope.refusal is not None:
            raise memory.scope.refusal
    elif memory.current != DEFAULT_STREAM and capture_state:  # That one cannot be captured.
        with memory.device:
            if capture_state(memory.current):
                raise CaptureError(memory)


def _adopt_foreign(value: Any, vendors: Vendors) -> DeviceArray:
    package = getattr(framework_of(value), "name", type(value).__module__.partition(".")[0])
    if hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__"):
        device_type, ordinal = map(int, value.__dlpack_device__())
        fitting = (each for each in vendors(None) if device_type in each.dlpack_types)
        binding = _vendor_for(fitting, f"DLPack's device type {device_type}")
        layout, maker = dlpack.read(value, binding.default_stream), DEFAULT_STREAM
    else:
        binding = _vendor_for([*vendors("cuda"), *vendors("rocm")], "cuda")
        layout, maker = _read_interface(value, binding)
        # An empty array has no address to tell its device by.
        found = binding.ordinal_of(layout.address) if layout.address else binding.current_device()
        if found is None:
            raise TypeError("its __cuda_array_interface__ describes host memory; pass a NumPy view")
        ordinal = found
    memory = memory_of(libraries.foreign(binding.kind, ordinal, package), binding)
    memory.device.order(memory.stream, after=maker)
    return DeviceArray(memory, *layout)


def _read_interface(value: Any, binding: Binding) -> tuple[ArrayDescription, int]:
    """The array, and the stream on which it is being made."""
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("it is a masked array, whose mask would be lost")
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V":  # The interface has no name for bfloat16, nor for fields.
        named = any(name for name, *_ in interface.get("descr") or ())
        own = getattr(value, "dtype", None)
        dtype = (
            own if isinstance(own, np.dtype) else np.dtype(interface["descr"]) if named else dtype
        )
        dtype = BFLOAT16 if str(own).endswith("bfloat16") else dtype
    (address, read_only), strides = interface["data"], interface.get("strides")
    shape, strides = tuple(interface["shape"]), None if strides is None else tuple(strides)
    maker = binding.shared_stream(interface.get("stream") or DEFAULT_STREAM)
    return ArrayDescription(address or 0, shape, dtype, strides, value, not read_only), maker


def _vendor_for(vendors: Iterable[type[Binding]], device: str) -> Binding:
    reasons = []
    for vendor in vendors:
        try:
            return vendor.load()
        except UnavailableError as error:
            reasons.append(f"backend {vendor.kind!r} cannot start: {error}")
    raise UnavailableError(
        "; ".join(reasons) or f"no backend takes arrays on {device}; move them to the host"
    )
