"""Running an agreed collective on a device, in order with the streams that it touches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...arrays import Operand
from ...arrays.memory import Memory
from ...backend import Backend, Call
from ...kernels.device.memory import DeviceMemory, Joined
from ...kernels.device.staging import stage
from ...kernels.device.timeline import Timeline
from ...transport.group import RingGroup
from .. import layout
from ..routed import RoutedCall
from .streams import DeviceStreams


class DeviceCollectives:
    def __init__(self, group: RingGroup) -> None:
        self._group = group
        self.timeline = Timeline.of(group.ring)
        self.streams = DeviceStreams(self.timeline)

    def run(
        self,
        plan: RoutedCall,
        backend: Backend,
        kernel: layout.Kernel | None,
        source: Operand | None,
        target: Operand | None,
        model: Operand | None,
    ) -> Any:
        """This rank's result. Without a `kernel` the ring's CPU backend does the work."""
        given = target or model
        memory = backend.memory_in(None) if given is None else given.memory
        if not isinstance(memory, DeviceMemory):
            out = self._queue(plan, backend, kernel, memory, source, target)
        else:
            device, stream, timeline = memory.device, memory.stream, self.timeline
            timeline.libraries[memory.library] = None
            with device, Joined(memory, () if source is None else (source.memory,)):
                timeline.follow(device, stream)
                out = self._queue(plan, backend, kernel, memory, source, target)
                timeline.add(device, stream, plan.request)
        return memory.to_host(out) if given is None and out is not None else out

    @contextmanager
    def joined(self, memories: Sequence[Memory]) -> Iterator[None]:
        """Have work on the first of `memories` follow that on the others, and on the ring."""
        with Joined(memory := memories[0], memories):
            if isinstance(memory, DeviceMemory):
                self.timeline.follow(memory.device, memory.stream)
            yield

    def _queue(
        self,
        plan: RoutedCall,
        backend: Backend,
        kernel: layout.Kernel | None,
        memory: Memory,
        source: Operand | None,
        target: Operand | None,
    ) -> Any:
        x = source.data if source is not None and plan.sends else None
        out = None
        if plan.shape is not None:
            out = memory.empty(plan.shape, plan.call.dtype) if target is None else target.data
        if x is not None and isinstance(memory, DeviceMemory):
            x.memory = memory
        layout.run(plan, backend, memory, kernel or self._through_host(memory), x, out)
        return out

    def _through_host(self, memory: Memory) -> layout.Kernel:
        def kernel(call: Call, x: Any, out: Any) -> bool:
            stage(self._group, memory, call, x, out)
            return True

        return kernel
