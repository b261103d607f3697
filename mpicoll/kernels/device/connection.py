"""A vendor's communicator: making it, queueing collectives on it, and ending it."""

import ctypes
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from ... import dtypes
from ...backend import Call
from ...collectives import BROADCAST, REDUCE
from ...dtypes import DType
from ...errors import UnavailableError
from ...transport.group import RingGroup
from ...transport.waiting import Backoff
from ..channel import swaps_blocks
from ..reference.numerics import fold
from .array import DeviceArray
from .binding import OPERATIONS, Binding, VendorError
from .memory import DeviceMemory
from .runtime import Device

_BYTE = np.dtype(np.uint8)
_LONGEST_ROUND = 0.1
_RELEASE_SECONDS = 2.0
"""Some libraries release a communicator only when all ranks do, but closing a ring is local."""
_ABORT_SECONDS = 2.0
_CONNECT_POLL = 1e-3

Message = tuple[int, DeviceArray]
"""A peer and a dense array."""
Natives = set[tuple[DType, str]]
"""The dtypes and reductions that the library is to be trusted with."""


def advertised(binding: Binding, exact_order: bool) -> Natives:
    """The reductions that the library's header names. Only of integers is any order exact."""
    usable = (each for each in binding.dtypes if each.kind in "iu" or not exact_order)
    pairs = product(usable, binding.reductions)
    return {(dtype, name) for dtype, name in pairs if dtype in dtypes.REDUCTIONS[name]}


def offered(binding: Binding) -> set[str]:
    """The operations that the installed library has."""
    return {name for name in OPERATIONS if getattr(binding, name) is not None}


class VendorConnection:
    """Making it is collective. It has a thread for the calls that can block on other ranks."""

    def __init__(self, group: RingGroup, device: Device, natives: Natives) -> None:
        self.device = device
        self.busy_since: float | None = None
        """When this rank began a launch that has yet to get through."""
        self._group, self._binding = group, device.binding
        self._handle: int | None = None
        self._refusal: str | None = None
        self._settled, self._ending = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        self._abandoned = False
        self.natives = natives
        unique_id = self._share_id()
        self._keeper = threading.Thread(
            target=self._keep, args=(unique_id,), name=f"mpicoll {self._binding.title}", daemon=True
        )
        self._keeper.start()
        try:
            self._await_all()
            self.operations = set.intersection(*group.allgather_object(offered(self._binding)))
        except BaseException:
            self._abandoned = True
            self._ending.set()
            raise

    def reduce(
        self,
        call: Call,
        x: DeviceArray,
        out: DeviceArray | None,
        reduction: str,
        memory: DeviceMemory,
    ) -> None:
        """Queue a reducing collective on arrays of a dtype that the library reduces."""
        binding, name = self._binding, call.collective.name
        if out is None and not binding.takes_null:
            out = memory.scratch(x.shape, x.dtype)
        if name not in binding.in_place:
            x = _apart(x, out, memory)
        count = x.size // self._group.size if call.collective.splits else x.size
        kinds = binding.dtypes[x.dtype], binding.reductions[reduction]
        root = (call.root,) if call.collective is REDUCE else ()
        arguments = (x.address, _address(out), count, *kinds, *root)
        self._launch(partial(getattr(binding, name), *arguments), memory.stream)

    def move(self, call: Call, x: Any, out: Any, memory: DeviceMemory) -> None:
        """Queue a collective that only moves data. It moves bytes, so it takes any dtype."""
        binding, collective, rank = self._binding, call.collective, self._group.rank
        native = collective.name in self.operations
        if swaps_blocks(call) or (native and collective.name not in binding.in_place):
            x = _apart(x, out, memory)
        if not native:
            sends = [] if x is None else [(r, x[part]) for r, part in enumerate(call.sends)]
            receives = [] if out is None else [(r, out[p]) for r, p in enumerate(call.receives)]
            if sends and receives:
                memory.copy(receives.pop(rank)[1], sends.pop(rank)[1])
            self.exchange(sends, receives, memory.stream)
            return
        source = out.address if x is None and collective is BROADCAST else _address(x)
        blocks = call.block * call.dtype.itemsize, binding.dtypes[_BYTE]
        root = (call.root,) if collective.rooted else ()
        arguments = (source, _address(out), *blocks, *root)
        self._launch(partial(getattr(binding, collective.name), *arguments), memory.stream)

    def exchange(self, sends: Iterable[Message], receives: Iterable[Message], stream: int) -> None:
        """Queue sends and receives, which the peers are known to match, as one step."""
        binding, byte = self._binding, self._binding.dtypes[_BYTE]

        def grouped(handle: int, stream: int) -> bool:
            binding.begin_group()
            try:
                for function, messages in ((binding.send, sends), (binding.recv, receives)):
                    for peer, array in messages:
                        if array.nbytes:
                            function(array.address, array.nbytes, byte, peer, handle, stream)
            finally:
                queued: bool = binding.end_group()
            return queued

        self._launch(grouped, stream)

    def try_reductions(
        self, call: Call, memory: DeviceMemory, watch: Callable[[Device, int, str], object]
    ) -> None:
        """Keep the reductions that the library accepts and gets right on all ranks. Collective."""
        rank, size, results = self._group.rank, self._group.size, {}
        for dtype, reduction in sorted(self.natives, key=str):
            samples = [_sample(dtype, each) for each in range(size)]
            fold(samples, reduction, expected := np.empty_like(samples[0]))
            array = memory.from_host(samples[rank])
            try:
                self.reduce(call, array, array, reduction, memory)
            except VendorError:
                continue
            watch(self.device, memory.stream, f"a trial of {reduction} on {dtype}")
            results[dtype, reduction] = array, expected
        right = {
            pair
            for pair, (array, expected) in results.items()
            if np.array_equal(memory.to_host(array), expected, equal_nan=pair[0].kind == "f")
        }
        self.natives = set.intersection(*self._group.allgather_object(right))

    def check_health(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                if self._handle is not None:
                    with self.device:
                        self._binding.poll(self._handle)
            finally:
                self._lock.release()

    def abort(self) -> bool:
        """End the queued work, whose results are then undefined.

        False if a thread is stuck inside the library, which must then be left alone.
        """
        if not self._lock.acquire(timeout=_ABORT_SECONDS):
            return False
        try:
            handle, self._handle = self._handle, None
            self._ending.set()
            if handle is not None:
                with self.device:
                    self._binding.abort(handle)
        finally:
            self._lock.release()
        return True

    def close(self) -> None:
        self._ending.set()
        backoff = Backoff()
        while self._keeper.is_alive() and time.monotonic() - backoff.since < _RELEASE_SECONDS:
            backoff.idle("close")
        if (refusal := self._refusal) is not None:
            self._refusal = None
            raise VendorError(refusal)

    def _launch(self, function: Callable[[int, int], bool], stream: int) -> None:
        """Make a call, and wait until a non-blocking library has put it on the stream."""
        backoff = Backoff()
        try:
            self.busy_since = time.monotonic()
            queued = self._inside(function, stream)
            while not (queued or self._inside(self._binding.poll)):
                backoff.idle(f"a launch of {self._binding.title}")
        finally:
            self.busy_since = None

    def _inside(self, function: Callable[..., bool], *arguments: int) -> bool:
        with self.device, self._lock:
            if self._handle is not None:
                return function(self._handle, *arguments)
        self._group.ring.check()
        raise VendorError(f"the {self._binding.title} communicator has been aborted")

    def _share_id(self) -> Any:
        buffer = (ctypes.c_ubyte * self._binding.id_bytes)()
        offer: bytes | str | None = None
        if self._group.rank == 0:
            try:
                with self.device:
                    self._binding.new_id(buffer)
                offer = bytes(buffer)
            except VendorError as error:
                offer = str(error)
        if isinstance(shared := self._group.allgather_object(offer)[0], str):
            raise UnavailableError(f"{shared} ({self._group.ring.name(0)})")
        return type(buffer).from_buffer_copy(shared)

    def _keep(self, unique_id: Any) -> None:
        binding = self._binding
        try:
            with self.device:
                self._handle = self._connect(unique_id)
                self._settled.set()
                self._ending.wait()
                with self._lock:
                    handle, self._handle = self._handle, None
                if handle is not None:
                    (binding.abort if self._abandoned else binding.release)(handle)
        except VendorError as error:
            self._refusal = str(error)
            self._settled.set()

    def _connect(self, unique_id: Any) -> int:
        group, binding = self._group, self._binding
        place = group.rank, group.size, self.device.ordinal
        handle: int = binding.connect(unique_id, *place, binding.config)
        try:
            while not (binding.poll(handle) or self._ending.wait(_CONNECT_POLL)):
                pass
        except VendorError:
            binding.abort(handle)
            raise
        return handle

    def _await_all(self) -> None:
        """The ranks keep meeting on the host, as one's failure leaves the others in the library."""
        ring, began, patience = self._group.ring, time.monotonic(), 1e-3
        while True:
            state: bool | str = self._settled.wait(patience)
            if self._refusal is not None:
                state = self._refusal
            elif not state and ring.timeout is not None and time.monotonic() - began > ring.timeout:
                state = f"{self._binding.title} has not connected after {ring.timeout:g} s"
            states = self._group.allgather_object(state)
            if reason := next((each for each in states if isinstance(each, str)), None):
                ranks = [rank for rank, each in enumerate(states) if each == reason]
                raise UnavailableError(f"{reason} ({ring.name(*ranks)})")
            if all(states):
                return
            patience = min(2 * patience, _LONGEST_ROUND)


def _address(array: DeviceArray | None) -> int | None:
    return None if array is None else array.address


def _apart(x: Any, out: Any, memory: DeviceMemory) -> Any:
    if x is None or out is None or memory.overlap(x, out) is None:
        return x
    memory.copy(copy := memory.scratch(x.shape, x.dtype), x)
    return copy


def _sample(dtype: DType, rank: int) -> np.ndarray:
    """Values whose reductions do not depend on the order, and that show the usual faults."""
    if dtype.kind in "iu":
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        edges = [high, high, low, 0, high // 2 + 1, 1, high - 2, 3, low + 1]
        return np.roll(np.array(edges, dtype), rank)
    first = [np.nan, np.inf, -np.inf, -3, 0.5, 1 / 3]
    return np.array(first if rank == 0 else [1, 1, 1, 1, 1, 0], dtype)
