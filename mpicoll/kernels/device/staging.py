"""Running a call on device arrays through host memory and the ring's CPU backend."""

from typing import Any

import numpy as np

from ...arrays.memory import Memory
from ...backend import Backend, Call
from ...dtypes import DType
from ...transport.group import RingGroup
from .memory import PINNED_BYTES, DeviceMemory
from .pieces import pieces


class _Unpinned:
    """The transfers of a DeviceMemory, for the memory of a plug-in."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def pinned(self, length: int, dtype: DType) -> np.ndarray:
        return np.empty(length, dtype)

    def fetch(self, host: np.ndarray, source: Any) -> None:
        host[:] = self._memory.to_host(source)

    def put(self, target: Any, host: np.ndarray) -> None:
        self._memory.copy(target, self._memory.from_host(host))


def stage(group: RingGroup, memory: Memory, call: Call, x: Any, out: Any) -> None:
    """Run `call` on flat arrays of `memory`, a bounded piece at a time. It waits for `x`."""
    assert isinstance(group.host, Backend)
    if group.host.supports(call.collective, call.dtype, call.reduction).path is None:
        group = group.subset(range(group.size))  # Its CPU backend is the reference.
    bus = memory if isinstance(memory, DeviceMemory) else _Unpinned(memory)
    for part, sent, received in pieces(call, x, out, group.ring.settings.chunk(PINNED_BYTES)):
        source = None if x is None else bus.pinned(sent.length, call.dtype)
        result = None if out is None else bus.pinned(received.length, call.dtype)
        if source is not None and sent.parts:
            for place, packed in sent.parts:
                bus.fetch(source[packed], x[place])
            memory.synchronize()
        group.run_on_host(part, source, result)
        if result is not None:
            for place, packed in received.parts:
                bus.put(out[place], result[packed])
