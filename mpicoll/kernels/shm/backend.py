"""The `shm` backend."""

import platform
import sysconfig
from math import prod
from typing import Any

import numpy as np

from ...backend import Call
from ...collectives import Shape
from ...dtypes import DType
from ...errors import MpicollError, UnavailableError
from ...transport.group import RingGroup
from ..channel import Channel, barrier_call
from ..native import library, mapping, regions
from ..native.geometry import whole_pages
from ..native.link import open_pipes
from ..native.plans import Plans
from ..native.records import Plan
from ..native.segment import Segment
from ..native.shortcuts import CompiledShortcuts

_PROCESSORS = ("x86_64", "aarch64")
_SIGNATURE = [name for name, *_ in Plan._fields_].index("signature")


class SharedMemory(Channel):
    summary = "compiled kernels over shared memory"

    @classmethod
    def probe(cls) -> None:
        if platform.machine() not in _PROCESSORS:
            raise UnavailableError(f"it needs {' or '.join(_PROCESSORS)}, not {platform.machine()}")
        if sysconfig.get_config_var("Py_GIL_DISABLED"):
            raise UnavailableError("it needs a build of Python that has the GIL")
        library.load()

    def __init__(self, group: RingGroup) -> None:
        super().__init__(group)
        self._segment, self._plans = self._set_up(group)
        self._attempt = self._segment.bind("attempt")
        self._meeting = self._plans.get(barrier_call(group.size))
        self.shortcuts = CompiledShortcuts(self._segment, self._plans)

    def _set_up(self, group: RingGroup) -> tuple[Segment, Plans]:
        if group.local_size < group.size:
            raise UnavailableError(f"the ranks are on {len(set(group.hosts))} hosts")
        segment = Segment(group)
        return segment, Plans(segment)

    def open(self) -> None:
        open_pipes(self._segment)

    def agree(self, signature: int) -> bool:
        self._meeting[_SIGNATURE] = signature
        return self._run(self._meeting, None, None)

    def attempt(self, call: Call, x: Any, out: Any) -> bool:
        return self._run(self._plans.get(call), x, out)

    def empty(self, shape: Shape, dtype: DType) -> np.ndarray:
        group, nbytes = self._segment.group, prod(shape) * dtype.itemsize
        if nbytes < self._plans.large_bytes or group.size == 1:
            return np.empty(shape, dtype)
        part = whole_pages(nbytes)
        try:
            memory = mapping.share(group, part)
        except UnavailableError:
            return np.empty(shape, dtype)
        regions.register(memory)
        return np.ndarray(shape, dtype, memory.view(), group.rank * part)

    def close(self) -> None:
        self._segment.close()

    def _run(self, plan: np.ndarray, x: Any, out: Any) -> bool:
        agreed = self._attempt(plan, x, out)
        if agreed is None:
            self.group.ring.check()
            raise MpicollError("a collective was called from inside another on the same ring")
        return bool(agreed)
