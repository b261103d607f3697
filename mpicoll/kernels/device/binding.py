"""Calling a vendor's libraries through ctypes, by names and argument orders of our own."""

import ctypes
import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import c_int, c_size_t, c_void_p
from functools import cache, partial
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar, Self

from ...dtypes import DType
from ...errors import MpicollError, UnavailableError

PATH_VARIABLE = "MPICOLL_LIBRARY_PATH"
DEFAULT_STREAM = 0

_BLOCKS = "source target count dtype"
OPERATIONS = {
    # The runtime.
    "device_count": "",
    "current_device": "",
    "select": "ordinal",
    "bus_id": "buffer length ordinal",
    "locate": "buffer source",
    "read_attributes": "length buffer target source",
    "device_handle": "ordinal",
    "retain_context": "device",
    "push_context": "context",
    "pop_context": "",
    "allocate": "nbytes",
    "free": "source",
    "allocate_pinned": "nbytes",
    "free_pinned": "source",
    "copy": "target source nbytes direction stream",
    "copy_rows": "target target_step source source_step nbytes count direction stream",
    "new_stream": "",
    "capture_state": "stream",
    "exchange_capture_mode": "buffer",
    "new_event": "",
    "record": "event stream",
    "query_event": "event",
    "block_on_event": "event",
    "stream_wait": "stream event",
    # The communication library.
    "version": "",
    "new_id": "buffer",
    "connect": "id rank size ordinal config",
    "release": "comm",
    "abort": "comm",
    "health": "comm",
    "allreduce": f"{_BLOCKS} op comm stream",
    "reduce": f"{_BLOCKS} op root comm stream",
    "reduce_scatter": f"{_BLOCKS} op comm stream",
    "broadcast": f"{_BLOCKS} root comm stream",
    "allgather": f"{_BLOCKS} comm stream",
    "alltoall": f"{_BLOCKS} comm stream",
    "gather": f"{_BLOCKS} root comm stream",
    "scatter": f"{_BLOCKS} root comm stream",
    "send": "source count dtype peer comm stream",
    "recv": "target count dtype peer comm stream",
    "begin_group": "",
    "end_group": "",
}
"""The arguments of each operation, in the order in which mpicoll gives them."""

_POINTERS = ["source", "target", "buffer", "context", "id", "config", "comm", "stream", "event"]
_SIZES = ["count", "nbytes", "source_step", "target_step"]
_TYPES: dict[str, Any] = dict.fromkeys(_POINTERS, c_void_p) | dict.fromkeys(_SIZES, c_size_t)
_OUTPUTS: dict[str, Any] = {"*int": c_int, "*handle": c_void_p}


class VendorError(MpicollError):
    """A vendor's function reported a failure."""


class _IntegerByAddress:
    @staticmethod
    def from_param(value: int) -> Any:
        return ctypes.byref(c_int(value))


class Binding:
    """A vendor's two libraries. Each of OPERATIONS is an attribute, or None if it lacks it.

    A subclass declares an operation as the C call, with its arguments named as in OPERATIONS.
    `name=1` is a constant, `&name` an integer passed by address, and `*int` or `*handle` an output,
    which the operation returns. A leading `?` marks a function that older releases lack. Every
    status is checked, and an operation without an output returns whether it was not `busy`.
    """

    kind: ClassVar[str]
    """The name of the device type."""
    title: ClassVar[str]
    """The name of the communication library."""
    dlpack_types: ClassVar[tuple[int, ...]]
    runtime_calls: ClassVar[Mapping[str, str]]
    library_calls: ClassVar[Mapping[str, str]]
    types: ClassVar[Mapping[str, Any]] = {}
    """The C types of arguments, where they are unusual."""
    busy: ClassVar[Mapping[str, int]] = {}
    """By operation, the status that means "not yet"."""
    to_device: ClassVar[int]
    to_host: ClassVar[int]
    on_device: ClassVar[int]
    default_stream: ClassVar[int | None] = None
    """DLPack's number for the default stream, where DLPack knows this vendor's streams."""
    implicit_streams: ClassVar[tuple[int, ...]] = ()
    """Handles of streams that the default one waits for, and that wait for it. One may be another
    stream on each thread, so mpicoll uses the default stream in their place."""
    capture_blocks_events: ClassVar[bool] = False
    """Whether an event is unusable while the stream that it was recorded on captures a graph."""
    config: ClassVar[bytes | None] = None
    """The options of a new communicator."""
    in_place: ClassVar[frozenset[str]]
    """The collectives whose input may be its own place in the result."""
    takes_null: ClassVar[bool] = True
    """Whether `reduce` needs no buffer for the result off the root."""
    documented: ClassVar[bool] = False
    """Whether each reduction is known to work on each dtype. If not, they are tried first."""
    dtypes: Mapping[DType, int]
    reductions: Mapping[str, int]
    id_bytes: int
    library_success = 0

    def __init__(self) -> None:
        self.__dict__.update(dict.fromkeys(OPERATIONS))
        self.runtime = self.load_runtime()
        self.bind(self.runtime, self.runtime_calls, 0, self.runtime_error)
        try:
            self.count: int = self.device_count()
            reason = "the runtime sees none"
        except VendorError as error:
            self.count, reason = 0, str(error)
        if not self.count:
            raise UnavailableError(f"no {self.kind} device: {reason}")
        self.library = self.load_library()
        self.bind(self.library, self.library_calls, self.library_success, self.library_error)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)  # Only here so that type checkers allow the operations.

    @classmethod
    def load(cls) -> Self:
        """The one instance, made at first use."""
        binding: Self = _loaded(cls, os.environ.get(PATH_VARIABLE))  # type: ignore[arg-type]
        return binding

    def load_runtime(self) -> ctypes.CDLL:
        raise NotImplementedError

    def load_library(self) -> ctypes.CDLL:
        raise NotImplementedError

    def runtime_error(self, status: int) -> str:
        """What a status of the runtime means."""
        raise NotImplementedError

    def library_error(self, status: int) -> str:
        """What a status of the communication library means."""
        raise NotImplementedError

    def release_name(self) -> str:
        """The communication library's name, with its version where it tells."""
        return self.title

    def address_of(self, ordinal: int) -> str:
        """Where a device is on its host's bus."""
        text = ctypes.create_string_buffer(64)
        self.bus_id(text, len(text), ordinal)
        return text.value.decode()

    def disguise(self) -> object:
        """Ranks on one device can use the library if this differs between them."""
        return None

    def ordinal_of(self, address: int) -> int | None:
        """The device that holds `address`, or None if that is host memory."""
        raise NotImplementedError

    def enter(self, ordinal: int) -> Callable[[], object] | None:
        """Make a device the thread's current one. Returns what undoes that, if anything must."""
        if (previous := self.current_device()) == ordinal:
            return None
        self.select(ordinal)
        # Going back to device 0 may take memory on it, which our own threads have no use for.
        is_ours = threading.current_thread().name.startswith("mpicoll")
        return None if is_ours else partial(self.select, previous)

    def shared_stream(self, handle: int) -> int:
        """A stream that is the same on all threads, and in order with this thread's `handle`."""
        return DEFAULT_STREAM if handle in self.implicit_streams else handle

    def poll(self, comm: int) -> bool:
        """Whether the library has carried out the last call. Raises if it has met an error."""
        if self.health is not None:
            self.health(comm)
        return True

    def enter_watchdog(self) -> None:
        """Prepare this thread to poll events while others use the device."""

    def bind(
        self,
        library: ctypes.CDLL,
        calls: Mapping[str, str],
        success: int,
        explain: Callable[[int], str],
    ) -> None:
        for operation, declaration in calls.items():
            symbol, *parameters = parse(declaration)
            if hasattr(library, symbol):
                statuses = (success, self.busy.get(operation, success))
                bound = self._bound(operation, library[symbol], parameters, statuses, explain)
                setattr(self, operation, bound)
            elif not declaration.startswith("?"):
                raise UnavailableError(f"{path_of(library)} is too old: it has no {symbol}")

    def _bound(
        self,
        operation: str,
        function: Any,
        parameters: Sequence[str],
        statuses: tuple[int, int],
        explain: Callable[[int], str],
    ) -> Callable[..., Any]:
        given = OPERATIONS[operation].split()
        constants = tuple(int(each.partition("=")[2]) for each in parameters if "=" in each)
        output = next((_OUTPUTS[each] for each in parameters if each in _OUTPUTS), None)
        known = [
            *given,
            *(each for each in parameters if "=" in each),
            *filter(_OUTPUTS.get, parameters),
        ]
        places = [known.index(each.lstrip("&")) for each in parameters]
        # With fewer than two places, itemgetter would give no tuple.
        arrange = itemgetter(*places) if len(places) > 1 else itemgetter(slice(len(places)))
        function.argtypes = [self._type_of(each) for each in parameters]
        success, busy = statuses

        def failure(status: int) -> VendorError:
            return VendorError(f"{function.__name__} failed: {explain(status)} (status {status})")

        def call(*arguments: Any) -> bool:
            if (status := function(*arrange(arguments + constants))) == success:
                return True
            if status == busy:
                return False
            raise failure(status)

        def call_for_output(*arguments: Any) -> int:
            result = output()  # type: ignore[misc]
            if (status := function(*arrange((*arguments, *constants, result)))) not in statuses:
                raise failure(status)
            return result.value or 0

        return call if output is None else call_for_output

    def _type_of(self, parameter: str) -> Any:
        if parameter in _OUTPUTS:
            return ctypes.POINTER(_OUTPUTS[parameter])
        if parameter.startswith("&"):
            return _IntegerByAddress
        return self.types.get(parameter) or _TYPES.get(parameter, c_int)


@cache
def _loaded(vendor: Any, path: str | None) -> Any:
    return vendor()


def parse(declaration: str) -> list[str]:
    """The symbol of a declared call, and its parameters."""
    return re.findall(r"[\w=&*]+", declaration)


def open_library(names: Sequence[str], folders: Iterable[str | Path]) -> ctypes.CDLL:
    """The first library of one of `names`. One that a framework has loaded comes before others."""
    chosen = [each.strip() for each in os.environ.get(PATH_VARIABLE, "").split(os.pathsep)]
    chosen, folders = [each for each in chosen if each], list(folders)

    def files(places: Iterable[str | Path]) -> list[tuple[str, int]]:
        paths = (Path(place, name).expanduser() for place in places for name in names)
        return [(str(path.absolute()), 0) for path in paths if path.exists()]

    loaded, by_system = ([(name, mode) for name in names] for mode in (os.RTLD_NOLOAD, 0))
    for name, mode in (*files(chosen), *loaded, *files(folders), *by_system):
        try:
            return ctypes.CDLL(name, mode)
        except OSError as error:
            if os.sep in name:
                raise UnavailableError(f"{name} does not load: {error}") from None
    places = ", ".join([*chosen, *map(str, folders), "the system's library path"])
    raise UnavailableError(
        f"found no {' or '.join(names)} in {places}; {PATH_VARIABLE} can name its folder"
    )


def path_of(library: ctypes.CDLL) -> Path:
    """The file that `library` was loaded from."""
    link_map, request = ctypes.POINTER(ctypes.c_char_p)(), 2  # RTLD_DI_LINKMAP
    ctypes.CDLL("libdl.so.2").dlinfo(c_void_p(library._handle), request, ctypes.byref(link_map))
    return Path(os.fsdecode(link_map[1]))


def text_of(function: Any, argument: Any) -> str:
    """What a C function that returns a string says."""
    function.restype = ctypes.c_char_p
    return (function(argument) or b"").decode(errors="replace").strip()
