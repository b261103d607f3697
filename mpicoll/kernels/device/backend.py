"""The backend for any vendor: which way each call goes, and on which devices."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ...backend import Backend, Call, Support
from ...collectives import ALLREDUCE, BARRIER, Collective
from ...dtypes import DType
from ...errors import UnavailableError
from ...transport.group import RingGroup
from . import known_libraries, libraries, vendor_order
from .adoption import memory_of
from .binding import Binding
from .connection import Natives, VendorConnection, advertised, offered
from .exact_order import ExactReduction
from .launches import LaunchLock
from .memory import DeviceMemory
from .pieces import COLLECTIVES
from .staging import stage
from .timeline import Timeline
from .trials import verdict_on
from .vendor_order import WIDENED_BYTES, VendorReduction

TOKEN = np.dtype(np.int32)
_REDUCTIONS = (None, "sum", "prod", "max", "min", "avg", "band", "bor", "bxor")
_VENDORS_OWN = ("allreduce", "reduce", "reduce_scatter")
_STAGED = ("scan", "exscan")
_THROUGH_HOST = "so it goes through pinned host memory to the CPU backend"


class DeviceBackend(Backend):
    """A vendor's subclass names its `vendor` binding and its `device` type, and nothing else."""

    vendor: ClassVar[type[Binding]]
    in_place = True
    group: RingGroup
    memory: DeviceMemory

    @classmethod
    def probe(cls) -> None:
        cls.vendor.load()

    @classmethod
    def devices(cls) -> list[str]:
        binding = cls.vendor.load()
        return [
            f"{cls.device}:{ordinal} at {binding.address_of(ordinal)}, {binding.release_name()}"
            for ordinal in range(binding.count)
        ]

    @classmethod
    def foresee(
        cls,
        collective: Collective,
        dtype: DType,
        reduction: str | None,
        memory: Any = None,
        group: RingGroup | None = None,
    ) -> Support:
        binding = cls.vendor.load()
        if elsewhere := _on_host(collective, reduction):
            return elsewhere
        if reduction is None:
            path, reason = _moving(binding, collective, offered(binding))
        else:
            exact, ranks = (True, 2) if group is None else (_is_exact(group), group.size)
            facts = binding, advertised(binding, exact), exact, ranks
            method = _method(*facts, collective, dtype, reduction)
            path, reason = _reducing(binding, method, ranks, dtype, reduction, memory)
        return Support(
            path, f"{reason}; the first call on {cls.device} may find that it must stage"
        )

    def __init__(self, group: RingGroup) -> None:
        super().__init__(group)
        self.binding = self.vendor.load()
        self.exact_order = _is_exact(group)  # type: ignore[misc]
        self.timeline = Timeline.of(group.ring)
        self._launching = LaunchLock(group, group.ring.ring_id)
        self.connection: VendorConnection | None = None
        """For the devices that the ranks now use, unless the library cannot join those."""
        self._obstacle = f"{self.binding.title} has not connected"
        self._connections: dict[tuple[int, ...], VendorConnection | str] = {}
        self._methods: dict[tuple[Collective, DType, str], VendorReduction | None] = {}
        self._ordinals: Sequence[int | None] = ()
        # The rank's place on its host in the whole job, so that all its rings pick one device.
        family = group.ring.family
        local_rank = family.hosts[: family.rank].count(family.hosts[family.rank])
        own = libraries.own(self.device, local_rank % self.binding.count)
        self.memory = memory_of(own, self.binding)

    def memory_in(self, library: str | None) -> DeviceMemory:
        if library is None:
            return self.memory.now()
        device = self.memory.device
        with device:
            return memory_of(
                known_libraries.named(library, self.device, device.ordinal), self.binding
            )

    def place(self, ordinals: Sequence[int | None]) -> None:
        if ordinals == self._ordinals:
            return
        ordinal = ordinals[self.group.rank]
        self._use(self.memory.device.ordinal if ordinal is None else ordinal)
        chosen = tuple(self.group.allgather_object(self.memory.ordinal))
        if chosen not in self._connections:
            self._connections[chosen] = self._connect()
        found, self._ordinals = self._connections[chosen], ordinals
        self.connection, self._obstacle = (None, found) if isinstance(found, str) else (found, "")
        self._methods.clear()
        others = {d: c for d, c in self.timeline.active.items() if d.binding is not self.binding}
        mine = {} if self.connection is None else {self.memory.device: self.connection}
        self.timeline.active = others | mine

    def supports(
        self, collective: Collective, dtype: DType, reduction: str | None, memory: Any = None
    ) -> Support:
        """The path of a reduction depends on the kernels that come with the arrays' `memory`."""
        if elsewhere := _on_host(collective, reduction):
            return elsewhere
        if self.connection is None:
            return Support("staged", f"{self._obstacle}, {_THROUGH_HOST}")
        if reduction is None:
            return _moving(self.binding, collective, self.connection.operations)
        method = self._method(collective, dtype, reduction)
        return _reducing(self.binding, method, self.group.size, dtype, reduction, memory)

    def run(self, call: Call, x: Any, out: Any) -> None:
        """Queue any collective but the barrier."""
        if not call.block * call.dtype.itemsize:
            return
        group, connection, memory = self.group, self.connection, (x if out is None else out).memory
        if connection is None or call.collective.name in _STAGED:
            stage(group, memory, call, x, out)
        elif call.reduction is None:
            with self._launching:
                connection.move(call, x, out, memory)
        elif (method := self._method(call.collective, call.dtype, call.reduction)) is None:
            if group.size == 1:
                memory.copy(out, x)
                return
            reduce = getattr(ExactReduction(group, connection, memory, call), call.collective.name)
            with self._launching:
                reduce(x, out)
        elif method.path == "staged":
            stage(group, memory, call, x, out)
        else:
            chunk_bytes = group.ring.settings.chunk(WIDENED_BYTES)
            with self._launching:
                vendor_order.reduce(connection, memory, method, call, x, out, chunk_bytes)

    allreduce = reduce = reduce_scatter = broadcast = allgather = gather = scatter = alltoall = run
    allgatherv = gatherv = scatterv = alltoallv = reduce_scatterv = scan = exscan = run

    def barrier(self, call: Call, x: None, out: None) -> None:
        """Drain the compute streams, reduce one value, and wait for it."""
        memory, timeline = self.memory.now(), self.timeline
        device = memory.device
        with timeline.turn, device:
            for other in timeline.compute_streams():
                if other.device is device:
                    device.order(memory.stream, after=other.stream)
                else:
                    other.synchronize()
            timeline.follow(device, memory.stream)
            token = memory.scratch((1,), TOKEN)
            self.run(_allreduce_of(1, self.group.size), token, token)
            device.wait(timeline.add(device, memory.stream, "barrier()"))

    def close(self) -> None:
        try:
            self.timeline.close()
        finally:
            for connection in self._connections.values():
                if isinstance(connection, VendorConnection):
                    connection.close()

    def _use(self, ordinal: int) -> None:
        self.memory = memory_of(libraries.own(self.device, ordinal), self.binding)
        self.timeline.libraries[self.memory.library] = None  # For the default stream.

    def _connect(self) -> VendorConnection | str:
        """A connection for the ranks' devices, or why there can be none."""
        binding, group, device = self.binding, self.group, self.memory.device
        place = (group.hosts[group.rank], binding.address_of(device.ordinal), binding.disguise())
        places = group.allgather_object(place)
        if len(set(places)) < len(places):
            shared = next(each for each in places if places.count(each) > 1)
            sharing = group.ring.name(*(r for r, each in enumerate(places) if each == shared))
            return f"{sharing} share one device, which {binding.title} refuses"
        with self._launching:
            try:
                connection = VendorConnection(group, device, advertised(binding, self.exact_order))
            except UnavailableError as error:
                raise UnavailableError(f"backend {self.device!r} cannot start: {error}") from None
            self.timeline.connections.append(connection)
            if not binding.documented:
                memory, call = self.memory.now(), _allreduce_of(0, group.size)
                connection.try_reductions(call, memory, self.timeline.add)
        return connection

    def _method(
        self, collective: Collective, dtype: DType, reduction: str
    ) -> VendorReduction | None:
        if (key := (collective, dtype, reduction)) not in self._methods:
            assert self.connection is not None
            facts = self.binding, self.connection.natives, self.exact_order, self.group.size
            self._methods[key] = _method(*facts, *key)
        return self._methods[key]


def _is_exact(group: RingGroup) -> bool:
    return group.ring.settings.device_order == "exact"


def _method(
    binding: Binding,
    natives: Natives,
    exact: bool,
    ranks: int,
    collective: Collective,
    dtype: DType,
    reduction: str,
) -> VendorReduction | None:
    """How the vendor's library reduces, or None if it is only to move the data."""
    if collective.name not in _VENDORS_OWN or (exact and (dtype, reduction) not in natives):
        return None
    return vendor_order.choose(dtype, reduction, ranks, natives, binding.title)


def _reducing(
    binding: Binding,
    method: VendorReduction | None,
    ranks: int,
    dtype: DType,
    reduction: str,
    memory: Any,
) -> Support:
    if method is not None:
        path, reason = method[:2]
        return Support(path, f"{reason}, {_THROUGH_HOST}" if path == "staged" else reason)
    if ranks == 1:
        return Support("native", "on one rank it is a copy")
    library = memory.library if isinstance(memory, DeviceMemory) else libraries.own(binding.kind, 0)
    path, reason, _ = verdict_on(library, dtype, reduction)
    return Support(path, f"{binding.title} exchanges the blocks, and {reason}")


def _on_host(collective: Collective, reduction: object) -> Support | None:
    """For what never runs on the device. All that is not known here by name is declined."""
    if collective.name not in COLLECTIVES and collective is not BARRIER:
        return Support(None, f"it does not implement {collective.name}")
    if reduction not in _REDUCTIONS:
        return Support(None, "it does not implement that op")
    if collective.name in _STAGED:
        return Support("staged", f"the vendors' libraries have no scans, {_THROUGH_HOST}")
    return None


def _moving(binding: Binding, collective: Collective, operations: set[str]) -> Support:
    if collective is BARRIER:
        return Support("native", f"{binding.title} reduces one value, and the host waits for it")
    if collective.name in operations:
        return Support("native", f"{binding.title} has {collective.name}")
    return Support("native", f"built from {binding.title}'s grouped send and recv")


def _allreduce_of(length: int, size: int) -> Call:
    parts = (slice(0, length),) * size
    return Call(ALLREDUCE, TOKEN, "sum", 0, parts, parts, length, 1)
