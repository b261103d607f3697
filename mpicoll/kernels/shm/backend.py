"""The `shm` backend."""

from functools import cached_property

import numpy as np

from ...backend import Call
from ...errors import UnavailableError
from ...transport.group import RingGroup
from ..native.backend import NativeBackend
from ..native.segment import Segment
from .planner import SegmentPlanner


class SharedMemory(NativeBackend):
    summary = "compiled kernels over shared memory"
    interleaves = displaces = True

    allreduce = reduce = reduce_scatter = reduce_scatterv = scan = exscan = NativeBackend.run
    broadcast = allgather = gather = scatter = alltoall = barrier = NativeBackend.run
    allgatherv = gatherv = scatterv = alltoallv = NativeBackend.run

    def __init__(self, group: RingGroup) -> None:
        if group.local_size < group.size:
            raise UnavailableError(f"the ranks are on {len(set(group.hosts))} hosts")
        super().__init__(group, Segment(group))

    @cached_property
    def _planner(self) -> SegmentPlanner:
        group, ring = self.group, self.group.ring
        return SegmentPlanner(group.rank, group.size, ring.settings, ring.family.crowded)

    def plan(self, call: Call) -> np.ndarray:
        return self._planner.plan(call)
