"""The `shm` backend."""

import numpy as np

from ...backend import Call
from ...errors import UnavailableError
from ...transport.group import RingGroup
from ..native.backend import NativeBackend
from ..native.segment import Segment
from .planner import SegmentPlanner


class SharedMemory(NativeBackend):
    summary = "compiled kernels over shared memory"

    allreduce = reduce = reduce_scatter = reduce_scatterv = scan = exscan = NativeBackend.run
    broadcast = allgather = gather = scatter = alltoall = barrier = NativeBackend.run
    allgatherv = gatherv = scatterv = alltoallv = NativeBackend.run

    def __init__(self, group: RingGroup) -> None:
        if group.local_size < group.size:
            raise UnavailableError(f"the ranks are on {len(set(group.hosts))} hosts")
        super().__init__(group, Segment(group))
        self._planner = SegmentPlanner(self._segment)

    def plan(self, call: Call) -> np.ndarray:
        return self._planner.plan(call)
