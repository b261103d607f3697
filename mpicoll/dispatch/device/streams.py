"""A ring's communication stream, ordered against the compute streams by events."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from ... import arrays
from ...kernels.device.adoption import CaptureError
from ...kernels.device.memory import CommStreamScope, DeviceMemory
from ...kernels.device.runtime import Event
from ...kernels.device.timeline import Timeline
from ..stream import Stream
from ..work import Work

T = TypeVar("T")


class DeviceWork(Work[T]):
    """It is done once it is queued on the ring's stream, since waiting then costs no time."""

    def __init__(self, stream: Stream, timeline: Timeline, memories: list[DeviceMemory]) -> None:
        super().__init__(stream)
        self.memory = memories[0]
        self.end: Event | None = None
        self._timeline, self._libraries = timeline, [each.library for each in memories]

    def wait(self, timeout: float | None = None) -> T:
        """The result, after which the current compute stream may use it."""
        result = super().wait(timeout)
        if self.end is not None:
            self._timeline.check()
            for memory in map(DeviceMemory, self._libraries):
                memory.device.hold(memory.stream, self.end)
                memory.settle()
        return result


class DeviceStreams:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline

    def submit(
        self, stream: Stream, function: Callable[[], T], values: Any = (), nests: bool = False
    ) -> Work[T]:
        """Queue `function`, and have its work on the device of `values` follow what makes those."""
        stream.ring.check()
        refusal = None
        try:
            memories = self._memories(values)
        except CaptureError as error:
            memories, refusal = [error.memory], error
        if not memories:
            return stream.submit(function, nests=nests)
        device = memories[0].device
        memories = [each for each in memories if each.device is device]
        streams = () if refusal else {each.stream for each in memories}
        ready = [device.record(each) for each in streams]
        homes = {each.library: each.home for each in memories}
        scope = CommStreamScope(device, self._timeline.stream_on(device), homes, refusal)
        work: DeviceWork[T] = DeviceWork(stream, self._timeline, memories)

        def diverted() -> T:
            with device, scope:
                for event in ready:
                    device.hold(scope.stream, event)
                try:
                    return function()
                finally:
                    kept, scope.kept = scope.kept, []
                    work.end = self._timeline.add(
                        device, scope.stream, "an asynchronous call", kept
                    )

        return stream.submit(diverted, work, nests)

    def wait_compute(self, values: Any) -> None:
        for memory in self._memories(values):
            memory.device.order(self._timeline.stream_on(memory.device), after=memory.stream)

    def wait_comm(self, values: Any) -> None:
        self._timeline.check()
        for memory in self._memories(values):
            self._timeline.follow(memory.device, memory.stream)
            memory.settle()

    def _memories(self, values: Any) -> list[DeviceMemory]:
        """Those of the device arrays among `values` or, given nothing, those the ring has seen."""
        if not values:
            return self._timeline.compute_streams()
        found = {
            each.library: each for each in _each_memory(values) if isinstance(each, DeviceMemory)
        }
        self._timeline.libraries.update(dict.fromkeys(found))
        return list(found.values())


def _each_memory(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _each_memory(value)
        elif isinstance(value, Work):
            if isinstance(memory := getattr(value, "memory", None), DeviceMemory):
                yield memory.now()
        elif arrays.is_on_device(value):
            try:
                yield arrays.adopt(value).memory
            except CaptureError:
                raise
            except Exception:
                continue  # The call will find the same, and tell the other ranks.
