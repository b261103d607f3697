"""Running one collective on a ring that the calling thread has to itself.

A rank proposes the plan that it last used for the same arguments, or one that it can make alone.
If every rank proposes the same, that one meeting is all the agreement costs. If not, the ranks
exchange their requests, and either raise or make the plan together. So a rank may guess what it
cannot know, such as the root's shape or its peers' counts: a wrong guess only costs time.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

from .. import arrays
from ..arrays import CPU, Operand
from ..backend import Call
from ..collectives import ALLTOALL, ALLTOALLV, BARRIER, SCATTERV, Collective
from ..errors import MismatchError, PeerError, UnavailableError
from ..kernels.channel import MISS, barrier_call
from ..kernels.registry import Backends
from ..transport import state
from ..transport.group import RingGroup
from . import layout, requests
from .plans import Plan, Rows, make_plan, route
from .repertoire import Repertoire, key_of
from .requests import Options, Request, sign

if TYPE_CHECKING:
    from .device.collectives import DeviceCollectives

_INT64 = np.dtype(np.int64)
_BARRIER = Request(BARRIER.name)
_BARRIER_SIGNATURE = sign(_BARRIER.essence())

T = TypeVar("T")


class _InStep(Exception):
    """Carries an error that every rank knows of, and that so leaves the ring working."""


class Engine:
    def __init__(self, group: RingGroup) -> None:
        self.group = group
        self.ring = group.ring
        self.backends = Backends(group)
        self.channel = self.backends.channel
        self.shortcuts = self.channel.shortcuts
        self.repertoire = Repertoire(self.ring, self.backends)
        self._barrier = barrier_call(group.size, _BARRIER_SIGNATURE)
        self._devices: DeviceCollectives | None = None
        self._ordinals: dict[str, tuple[int | None, ...]] = {}
        """By device type, the device that each rank used last."""

    @property
    def devices(self) -> "DeviceCollectives":
        if self._devices is None:
            from .device.collectives import DeviceCollectives

            self._devices = DeviceCollectives(self.group)
        return self._devices

    @property
    def uses_devices(self) -> bool:
        return self._devices is not None or self.backends.asked_for.device != CPU

    def collective(
        self,
        collective: Collective,
        x: Any,
        out: Any,
        options: Options,
        like: Any = None,
        tally: Any = 0,
    ) -> Any:
        """Check, agree on and run a collective. A list for `tally` gets the rows from each rank."""
        return self._guarded(self._collective, collective, x, out, options, like, tally)

    def barrier(self) -> None:
        self.meet(_BARRIER, self._after_barrier, _BARRIER_SIGNATURE)

    def meet(self, request: Request, then: Callable[[], T], signature: int = 0) -> T:
        """Agree on a call that has no arrays, and do its work. `signature` saves signing it."""
        return self._guarded(self._meet, request, then, signature or sign(request.essence()))

    def reject(self, name: str, error: Exception) -> NoReturn:
        """Take this rank's place in collective `name`, tell the others of `error`, and raise it."""
        self._guarded(self._reject, name, error)
        raise AssertionError

    def _guarded(self, work: Callable[..., T], *arguments: Any) -> T:
        self.ring.check()
        try:
            return work(*arguments)
        except _InStep as signal:
            error = signal.args[0]
        except BaseException as failure:
            self.ring.give_up(failure)
        try:
            raise error
        finally:
            del error

    def _collective(
        self,
        collective: Collective,
        x: Any,
        out: Any,
        options: Options,
        like: Any,
        tally: Any,
    ) -> Any:
        rank, size = self.ring.rank, self.ring.size
        try:
            source = None if x is None else arrays.adopt(x)
            unwanted = out is None or (collective.to_root and options.root != rank)
            target = None if unwanted else arrays.adopt_out(out, source if out is x else None)
            model = source if like is None else arrays.adopt(like, "like")
            device = None if (given := target or model) is None else given.device
            ordinal = None if device in (None, CPU) else _ordinal(source, given)
            key = key_of(collective, options, source, target, device, ordinal)
            request, plan = None, self.repertoire.plans.get(key)
            if plan is None:
                request = requests.check(collective, options, source, device, rank, size)
                if source is not None and device != source.device:
                    role = "like" if target is None else "out"
                    raise ValueError(f"{role} is on {device}, but x is on {source.device}")
                ordinals = self._ordinals.get(device or CPU, ())
                placed = device == CPU or (ordinals and ordinals[rank] == ordinal)
                if request.shape is not None and not collective.uneven and placed:
                    plan = make_plan(collective, request, rank, size, None, ordinals)
                    plan.check_out(target)
        except Exception as error:
            self._reject(options.label or collective.name, error)
        result = MISS if plan is None else self._attempt(plan, source, target, model, options)
        if result is MISS:
            request = request or requests.check(collective, options, source, device, rank, size)
            if ordinal is not None:
                request = request._replace(ordinal=ordinal)
            if plan is None:
                self._agree(state.NO_PLAN, request)
            plan = self._negotiate(collective, request, options, target)
            if (result := self._attempt(plan, source, target, model, options)) is MISS:
                self._compare(request)  # Raises: only a rank whose `out` does not fit gives up now.
                raise RuntimeError(f"the ranks made different plans for {request}")
        assert plan is not None
        self.repertoire.note(key, plan, source, out if target is None else target.data, options)
        if result is not None:
            form = plan.request.form if source is None else source.form
            result = out if target is not None else arrays.present(result, model, form)
        if tally:
            tally[:] = plan.counts or ()
        return result

    def _attempt(
        self,
        plan: Plan,
        source: Operand | None,
        target: Operand | None,
        model: Operand | None,
        options: Options,
    ) -> Any:
        """The result of `plan`, or MISS if some rank proposed another."""
        call, device = plan.call, plan.request.device or CPU
        if not self._enter(call.signature, plan.request):
            return MISS
        if device != CPU:
            return self._attempt_on_device(plan, device, source, target, model)
        backend: Any = self.channel
        kernel: layout.Kernel | None = None
        if not options.label and not self.backends.channel_runs_host_calls:
            if not self.channel.agree(call.signature):
                return MISS
            backend, kernel = self._choose(plan, device)
        x = source.data if source is not None and plan.sends else None
        out = None
        if plan.shape is not None:
            out = backend.memory.empty(plan.shape, call.dtype) if target is None else target.data
        kernel, chunk = kernel or self.channel.attempt, self.ring.settings.chunk
        return out if layout.run(plan, backend, backend.memory, kernel, x, out, chunk) else MISS

    def _attempt_on_device(self, plan: Plan, device: str, *operands: Operand | None) -> Any:
        devices = self.devices
        with devices.timeline.turn:
            if not self.channel.agree(plan.call.signature):
                return MISS
            try:
                backend = self.backends.ensure(device)
                backend.place(plan.ordinals)
            except UnavailableError as error:
                raise _InStep(error) from None
            plan.runner = plan.runner or self._choose(plan, device)
            return devices.run(plan, backend, plan.runner[1], *operands)

    def _choose(self, plan: Plan, device: str) -> tuple[Any, layout.Kernel | None]:
        """The backend, and its kernel unless it is the channel."""
        call = plan.call
        try:
            choice = self.backends.choose(call.collective, device, call.dtype, call.reduction)
        except UnavailableError as error:
            raise _InStep(error) from None
        backend = self.backends.started[choice.backend]
        if backend is self.channel:
            return backend, None
        method = getattr(backend, call.collective.name)

        def kernel(call: Call, x: Any, out: Any) -> bool:
            method(call, x, out)
            return True

        return backend, kernel

    def _negotiate(
        self, collective: Collective, request: Request, options: Options, target: Operand | None
    ) -> Plan:
        rank, size = self.ring.rank, self.ring.size
        request, everyone = self._compare(request)
        rows = None
        if collective is ALLTOALLV:
            rows = self._exchange_counts([int(count) for count in options.counts])
        elif collective is SCATTERV:
            assert request.counts is not None
            received = [request.counts[rank] * (peer == request.root) for peer in range(size)]
            rows = Rows(request.counts, received, max(request.counts), None)
        elif collective.uneven:
            counts = [each.shape[0] if each.shape else 1 for each in everyone]
            rows = Rows([counts[rank]] * size, counts, max(counts), counts)
        ordinals: tuple[int | None, ...] = ()
        if (device := request.device or CPU) != CPU:
            before = self._ordinals.get(device, (None,) * size)
            pairs = zip(everyone, before, strict=True)
            ordinals = tuple(old if new.ordinal is None else new.ordinal for new, old in pairs)
            self._ordinals[device] = ordinals
        plan = make_plan(collective, request, rank, size, rows, ordinals)
        try:
            plan.check_out(target)
        except (TypeError, ValueError) as error:
            self._reject(request.name, error)
        return plan

    def _exchange_counts(self, sent: list[int]) -> Rows:
        # No rank sees all the counts, so the plans are tied together by when they were made.
        stamp, size = self.ring.state[state.CALLS], self.ring.size
        pairs, longest = [2] * size, max(sent)
        call = route(ALLTOALL, _INT64, None, 0, self.ring.rank, pairs, pairs, 2, stamp)
        outgoing = np.array([n for count in sent for n in (count, longest)], _INT64)
        self.group.run_on_host(call, outgoing, incoming := np.empty_like(outgoing))
        received = incoming.tolist()
        return Rows(sent, received[::2], max(received[1::2]), stamp)

    def _compare(self, request: Request) -> tuple[Request, list[Request]]:
        everyone = [Request(*each) for each in self.group.allgather_object(tuple(request))]
        try:
            return requests.reconcile(everyone, self.ring.rank, self.ring.hosts), everyone
        except (MismatchError, PeerError) as error:
            raise _InStep(error) from None

    def _reject(self, name: str, error: Exception) -> NoReturn:
        request = Request(name, error=f"{type(error).__name__}: {error}")
        self._agree(state.NO_PLAN, request)
        self.group.allgather_object(tuple(request))
        if type(error) in (TypeError, ValueError) and not str(error).startswith(name):
            error.args = (f"{name}: {error}",)
        raise _InStep(error)

    def _meet(self, request: Request, then: Callable[[], T], signature: int) -> T:
        while not self._agree(signature, request):
            self._compare(request)
        return then()

    def _after_barrier(self) -> None:
        others = [each for each in self.backends.started.values() if hasattr(each, BARRIER.name)]
        for backend in others:
            backend.barrier(self._barrier, None, None)  # type: ignore[attr-defined]
        if not others:
            self.shortcuts.learn((BARRIER, None, None, None, 0, 0), self._barrier, None)

    def _agree(self, signature: int, request: Request) -> bool:
        return self._enter(signature, request) and self.channel.agree(signature)

    def _enter(self, signature: int, request: Request) -> bool:
        """Record an agreement. False if the fast path has already had it, and it failed."""
        ring = self.ring
        if ring.state[state.DISAGREED]:
            ring.state[state.DISAGREED] = 0
            return False
        self.repertoire.describe(signature, request)
        ring.enter(signature)
        return True

    def close(self) -> None:
        self.repertoire.forget()
        try:
            if self._devices is not None:
                self._devices.timeline.close()
        finally:
            self.backends.close()


def _ordinal(source: Operand | None, place: Any) -> int | None:
    """Which device the result goes to. The input must be there too."""
    ordinal: int | None = place.memory.ordinal
    if source is not None and source.device == place.device and source.memory.ordinal != ordinal:
        raise ValueError(
            f"x is on {source.device}:{source.memory.ordinal}, "
            f"but the result is to be on {place.device}:{ordinal}"
        )
    return ordinal
