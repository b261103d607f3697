"""The `twolevel` backend."""

from collections.abc import Sequence
from typing import Any

from ...backend import Call
from ...transport.family import abandoned
from ...transport.group import RingGroup
from ..native.segment import Segment
from ..shm import SharedMemory
from .planner import Planner
from .plans import ProgramPlans
from .routes import Placement


class _HostSegment(Segment):
    def _missing(self) -> Sequence[int]:
        # Whoever a rank is waiting for may only be passing on what another host owes it.
        return self.group.ring.others


class TwoLevel(SharedMemory):
    """Its host's segment carries messages and the fast path, and programs run the collectives."""

    summary = "shared memory inside each host, MPI between hosts"
    _plans: ProgramPlans

    def _set_up(self, group: RingGroup) -> tuple[Segment, ProgramPlans]:
        planner = Planner(Placement(group.hosts, group.rank), group.ring.settings.chunk)
        # This is the last step with other hosts, as any of them may fail in the next.
        planner.hear(group.allgather_object(planner.own_nodes()))
        segment = _HostSegment(group.subset(planner.placement.mates))
        return segment, ProgramPlans(segment, group, planner)

    @property
    def traffic(self) -> tuple[int, int]:
        """The messages and bytes that this rank's collectives have sent to other hosts."""
        record = self._plans.connection.record
        return record.messages_sent, record.bytes_sent

    def attempt(self, call: Call, x: Any, out: Any) -> bool:
        try:
            return super().attempt(call, x, out)
        except BaseException:
            abandoned.append((x, out))
            raise

    def close(self) -> None:
        if self._segment.host.users or self._plans.connection.record.unfinished:
            abandoned.append(self._plans)
        else:
            self._plans.close()
        super().close()
