"""Which backends exist, and which of a ring's runs a given op, device and dtype."""

from collections.abc import Callable, Iterator
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NamedTuple, TypeVar

from .. import arrays
from ..arrays import CPU, Operand
from ..backend import CONTRACT_VERSION, Backend, Memory, Path
from ..collectives import Collective
from ..dtypes import DType
from ..errors import CollectiveTimeoutError, PeerError, UnavailableError
from ..runtime.watchdog import say
from ..transport.group import RingGroup
from .channel import Channel

ENTRY_POINT_GROUP = "mpicoll.backends"
AUTO = "auto"
_BUILT_IN = {
    "reference": "mpicoll.kernels.reference:Reference",
    "shm": "mpicoll.kernels.shm:SharedMemory",
    "twolevel": "mpicoll.kernels.twolevel:TwoLevel",
    "cuda": "mpicoll.kernels.device.cuda:Cuda",
    "rocm": "mpicoll.kernels.device.rocm:Rocm",
    "mlu": "mpicoll.kernels.device.mlu:Mlu",
    "xpu": "mpicoll.kernels.device.xpu:Xpu",
}
_DEVICES = ("cuda", "rocm", "mlu", "xpu")
"""The built-in backends that are named after the type of their device."""
_told_of_slowness = False
"""Whether a ring of this process has had to settle for the reference, and has said so."""

T = TypeVar("T")


class Choice(NamedTuple):
    """Which backend runs a call, and how. `str()` says why."""

    backend: str
    path: Path
    reason: str

    def __str__(self) -> str:
        return f"{self.backend} ({self.path}): {self.reason}"


@cache
def _built_in() -> dict[str, EntryPoint]:
    return {name: EntryPoint(name, value, ENTRY_POINT_GROUP) for name, value in _BUILT_IN.items()}


@cache
def _plug_ins() -> dict[str, EntryPoint]:
    return {point.name.lower(): point for point in entry_points(group=ENTRY_POINT_GROUP)}


_loaded = cache(EntryPoint.load)


def names() -> list[str]:
    """Every backend, usable or not; the built-in ones first."""
    return list(_built_in() | _plug_ins())


def check_name(name: str) -> None:
    if name != AUTO and name not in _BUILT_IN and name not in _plug_ins():
        raise ValueError(f"unknown backend {name!r}; expected one of {', '.join([AUTO, *names()])}")


def load(name: str) -> type[Backend]:
    """The class of backend `name`."""
    check_name(name)
    point = _built_in().get(name) or _plug_ins()[name]
    try:
        found = _loaded(point)
    except Exception as error:
        raise UnavailableError(f"{point.value} does not load: {error!r}") from error
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise UnavailableError(f"{point.value} is not a subclass of mpicoll.backend.Backend")
    if found.contract_version != CONTRACT_VERSION:
        raise UnavailableError(
            f"{point.value} is written for version {found.contract_version} of the backend "
            f"contract, and this mpicoll has version {CONTRACT_VERSION}"
        )
    if type(found.memory).owns is not Memory.owns:
        arrays.plug_in_memories[found.device] = found.memory
    return found


def _for_devices(device: str | None) -> Iterator[tuple[str, type[Backend]]]:
    """The backends for one type of device, or for any. Plug-ins load only if they are reached."""
    yield from ((name, load(name)) for name in _DEVICES if device in (None, name))
    for name in _plug_ins():
        try:
            kind = load(name)
        except UnavailableError:
            continue
        if kind.device != CPU and device in (None, kind.device):
            yield name, kind


def _adopt_for_plug_in(value: Any) -> Operand | None:
    for device, memory in arrays.plug_in_memories.items():
        if memory.owns(value):
            return Operand(value, device, memory=memory)
    return None


def _adopt_for_vendor(value: Any) -> Operand:
    return _adoption()(value, _vendors)


@cache
def _adoption() -> Callable[..., Operand]:
    from .device.adoption import adopt

    return adopt


def _vendors(device: str | None) -> Iterator[Any]:
    return (kind.vendor for _, kind in _for_devices(device) if hasattr(kind, "vendor"))


arrays.device_adopters += [_adopt_for_plug_in, _adopt_for_vendor]


def together(group: RingGroup, step: Callable[[], T]) -> T:
    """Do `step` on every rank. If it fails on any, all raise UnavailableError with the reason."""
    result: Any = None
    reason = None
    try:
        result = step()
    except (PeerError, CollectiveTimeoutError):
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, UnavailableError) else repr(error)
    reasons = group.allgather_object(reason)
    failed = [rank for rank, each in enumerate(reasons) if each is not None]
    if not failed:
        return result
    if isinstance(result, Backend):
        result.close()
    reason = reasons[failed[0]]
    alike = [group.ranks[rank] for rank in failed if reasons[rank] == reason]
    where = "" if len(alike) == group.size else f" ({group.ring.name(*alike)})"
    raise UnavailableError(f"{reason}{where}")


class Backends:
    """The backends of one ring. Making it is collective."""

    def __init__(self, group: RingGroup) -> None:
        assert isinstance(group.host, Channel)
        self._group = group
        self._asked = group.ring.settings.backend
        self._reference = group.host
        self._passed_over: list[str] = []
        self.started: dict[str, Backend] = {"reference": self._reference}
        self._by_device = {CPU: "reference"}
        self.channel: Channel = self._reference
        """Carries the agreement, and whatever no other backend is asked to."""
        self._channel_name = "reference"
        if self._asked not in (AUTO, "reference"):
            self._start(self._asked)
        if self._asked != "reference" and self._by_device[CPU] == "reference":
            self._start_fastest()
        group.host = self.channel
        self.channel.open()
        if (asked := self.asked_for).device != CPU:
            try:
                asked.place((None,) * group.size)
            except BaseException:
                self.close()
                raise
        self.channel_runs_host_calls = self.host_name == self._channel_name

    @property
    def host_name(self) -> str:
        return self._by_device[CPU]

    @property
    def asked_for(self) -> Backend:
        """The backend that the ring's settings name; under `auto`, the one for host arrays."""
        return self.started[self.host_name if self._asked == AUTO else self._asked]

    def ensure(self, device: str) -> Backend:
        """The backend for arrays on `device`, which starts now if it has not. Collective."""
        if device not in self._by_device:
            self._start(next(_for_devices(device))[0])
        return self.started[self._by_device[device]]

    def choose(
        self,
        collective: Collective,
        device: str,
        dtype: DType,
        reduction: str | None,
        memory: Memory | None = None,
    ) -> Choice:
        """The backend for a call on `device`. The path may depend on the `memory`. Local."""
        if (name := self._by_device.get(device)) is not None:
            extra: Any = (memory,) if name in _DEVICES else ()
            path, reason = self.started[name].supports(collective, dtype, reduction, *extra)
            # A plug-in may accept everything, and be older than this collective.
            if path is not None and not hasattr(self.started[name], collective.name):
                path, reason = None, f"it does not implement {collective.name}"
        else:
            name, kind = next(_for_devices(device))
            extra = (memory, self._group) if name in _DEVICES else ()
            path, reason = kind.foresee(collective, dtype, reduction, *extra)
        if path is not None:
            notes = self._passed_over if device == CPU else []
            return Choice(name, path, "; ".join([reason, *notes]))
        what = f"{collective.name} of {dtype}" + (f" with op {reduction!r}" if reduction else "")
        lacking = f"backend {name!r} cannot run {what}: {reason}"
        if not self._group.ring.settings.fallback:
            raise UnavailableError(f"{lacking} (and fallback=False)")
        has_it = self.channel.supports(collective, dtype, reduction).path is not None
        return Choice(self._channel_name if has_it else "reference", "fallback", lacking)

    def name_for(self, device: str) -> str:
        return self._by_device.get(device) or next(_for_devices(device))[0]

    def choose_for_messages(self) -> Choice:
        reason = "; ".join([self.channel.summary, *self._passed_over])
        return Choice(self._channel_name, "native", reason)

    def close(self) -> None:
        for backend in reversed(self.started.values()):
            backend.close()

    def _start_fastest(self) -> None:
        global _told_of_slowness
        group = self._group
        try:
            self._start("shm" if group.local_size == group.size else "twolevel")
        except UnavailableError as error:
            self._passed_over.append(str(error))
            told, _told_of_slowness = _told_of_slowness, True
            if not any(group.allgather_object(told)) and group.rank == 0:
                reason = " ".join(str(error).split())
                say(f"using the slower backend 'reference', because {reason}")

    def _start(self, name: str) -> None:
        def probed() -> type[Backend]:
            (found := load(name)).probe()
            return found

        try:
            is_proven = name in self._group.ring.probed
            kind = load(name) if is_proven else together(self._group, probed)
            backend = together(self._group, lambda: kind(self._group))
        except UnavailableError as error:
            raise UnavailableError(f"backend {name!r} cannot start: {error}") from None
        self.started[name] = backend
        self._by_device[backend.device] = name
        if isinstance(backend, Channel):
            self.channel, self._channel_name = backend, name
