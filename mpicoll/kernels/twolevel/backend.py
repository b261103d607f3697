"""The `twolevel` backend."""

from collections.abc import Sequence

import numpy as np

from ...backend import Call
from ...transport.family import abandoned
from ...transport.group import RingGroup
from ..native.backend import NativeBackend
from ..native.segment import Segment
from .network import has_rdma
from .planner import Planner
from .plans import ProgramPlans
from .routes import RADIX, Placement


class _HostSegment(Segment):
    def _missing(self) -> Sequence[int]:
        # Whoever a rank is waiting for may only be passing on what another host owes it.
        return self.group.ring.others


class TwoLevel(NativeBackend):
    """Its host's segment carries messages, and programs run the collectives."""

    summary = "shared memory inside each host, MPI between hosts"

    allreduce = reduce = reduce_scatter = reduce_scatterv = scan = exscan = NativeBackend.run
    broadcast = allgather = gather = scatter = alltoall = barrier = NativeBackend.run
    allgatherv = gatherv = scatterv = alltoallv = NativeBackend.run

    def __init__(self, group: RingGroup) -> None:
        settings = group.ring.settings
        placement = Placement(group.hosts, group.rank, settings.radix or RADIX)
        planner = Planner(placement, settings.chunk)
        # This is the last step with other hosts, as any of them may fail in the next.
        planner.hear(group.allgather_object(planner.survey(has_rdma())))
        super().__init__(group, _HostSegment(group.subset(planner.placement.mates)))
        self._plans = ProgramPlans(self._segment, group, planner)

    def plan(self, call: Call) -> np.ndarray:
        return self._plans.plan(call)

    @property
    def traffic(self) -> tuple[int, int]:
        """The messages and bytes that this rank's collectives have sent to other hosts."""
        record = self._plans.connection.record
        return record.messages_sent, record.bytes_sent

    def close(self) -> None:
        if self._segment.host.users or self._plans.connection.record.unfinished:
            abandoned.append(self)
        else:
            self._plans.close()
        super().close()
