"""Running one collective on a ring that the calling thread has to itself.

Compiled code runs the call if the plan cache has it. If not, this checks the arguments, prepares
the call and offers it again. It runs the call itself for the backends that have no compiled path,
and for arguments that compiled code does not take.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

from .. import arrays
from ..arrays import ARRAY, CPU
from ..backend import Backend, Call
from ..collectives import BARRIER, Collective, Shape
from ..errors import UnavailableError
from ..kernels.channel import barrier_call
from ..kernels.prepared import PlanCache, PreparedCall
from ..kernels.registry import Backends
from ..kernels.routing import COUNTS_STAGE, NOTE_WORDS, mix
from ..kernels.strings import Carrier
from ..transport.cores import MISS, miss
from ..transport.group import RingGroup
from ..transport.state import DISAGREED, NO_PLAN
from . import functions, layout, numbers, requests
from .agreement import Agreement, InStep
from .arguments import Arguments, Operands, check_out
from .cache import WORD, Preparer, input_shape, key_of
from .promotion import Promotion
from .requests import Meeting, Request
from .routed import RoutedCall

if TYPE_CHECKING:
    from .device.collectives import DeviceCollectives

_BARRIER = Request(BARRIER.name)
_BARRIER_SIGNATURE = requests.sign(_BARRIER.essence())
_BARRIER_KEY = key_of(Arguments(BARRIER), None)

T = TypeVar("T")


class Engine:
    def __init__(self, group: RingGroup) -> None:
        self.group = group
        self.ring = group.ring
        self.backends = Backends(group)
        self.channel = self.backends.channel
        self.cache = PlanCache.empty()
        self._agreement = Agreement(group, self.channel, self.cache)
        self._preparer = Preparer(self.ring, self.backends, self.cache)
        self.run = self.channel.accelerate(self._run_in_python, self.cache, in_turn=True)
        """Checks, agrees on and runs the collective with these `Arguments`."""
        self._run_cached = self.channel.accelerate(miss, self.cache, in_turn=True)
        self._devices: DeviceCollectives | None = None
        self._ordinals: dict[str | None, tuple[int | None, ...]] = {}
        """By device type, the device that each rank used last."""

    @property
    def devices(self) -> "DeviceCollectives":
        if self._devices is None:
            from .device.collectives import DeviceCollectives

            self._devices = DeviceCollectives(self.group)
        return self._devices

    @cached_property
    def carry(self) -> Carrier:
        """Moves strings of bytes with `run`."""
        return self.channel.carrier(self.run)

    @cached_property
    def promotion(self) -> Promotion:
        def prepare(given: Arguments) -> None:
            self._propose(given, Operands(given, self.ring.rank, self.ring.size))

        return Promotion(self.ring, self._run_cached, prepare)

    @property
    def uses_devices(self) -> bool:
        return self._devices is not None or self.backends.asked_for.device != CPU

    def meet(self, request: Request, then: Callable[[], T], signature: int = 0) -> T:
        """Agree on a call, and do its work. `signature` saves signing it.

        An error in `then` breaks the ring, as the other ranks may be waiting in a later step.
        """
        return self._agreement.guarded(self._agreement.meet, request, then, signature)

    def reject(self, name: str, error: Exception) -> NoReturn:
        """Take this rank's place in collective `name`, tell the others of `error`, and raise it."""
        self._agreement.guarded(self._agreement.reject, name, error)
        raise AssertionError

    def close(self) -> None:
        self.cache.clear()
        try:
            if self._devices is not None:
                self._devices.timeline.close()
        finally:
            self.backends.close()

    def _run_in_python(self, *arguments: Any) -> Any:
        given = Arguments(*arguments)
        if type(given.op) is str and (kind := numbers.COMPUTED_AS.get((type(given.x), given.op))):
            if given.x.bit_length() <= 64:  # Converting it cannot raise.
                return self.run(given.collective, kind(given.x), *arguments[2:])
        elif functions.needs_python(given):
            return functions.reduce_in_python(self, given)
        return self._agreement.guarded(self._run, given)

    def _run(self, given: Arguments) -> Any:
        if given.collective is BARRIER:
            return self._agreement.meet(_BARRIER, self._after_barrier, _BARRIER_SIGNATURE)
        if type(meeting := given.collective) is Meeting:
            keep = partial(self._keep_meeting, key_of(given, None), meeting.request, meeting)
            return self._agreement.meet(meeting.request, keep, meeting.signature)
        ring, agreement = self.ring, self._agreement
        if ring.state[DISAGREED] and (result := self.promotion.retry(given)) is not MISS:
            return result
        try:
            given = given.by_value()
            operands = Operands(given, ring.rank, ring.size)
            if operands.fits and operands.number is not None:
                given = given._replace(x=operands.number)
            key, prepared, plan = self._propose(given, operands)
            if plan is None:
                request = self._check(given, operands)
        except Exception as error:
            agreement.reject(given.collective.name, error)
        if plan and prepared.schedules and (result := self._run_cached(*given)) is not MISS:
            return result
        if plan is None:
            agreement.enter(request)
        elif agreement.enter(prepared, plan.lengths):
            result = self._attempt(prepared, plan, given, operands)
            if result is not MISS:
                return result
        return self._negotiate(key, given, operands)

    def _check(self, given: Arguments, operands: Operands) -> Request:
        source = operands.source
        example = source and (source.data.shape, source.data.dtype, source.form)
        request = requests.check(given, example, operands.device, self.ring.rank, self.ring.size)
        return request._replace(
            ordinal=operands.ordinal, number=operands.number, units=operands.units
        )

    def _propose(self, given: Arguments, operands: Operands) -> tuple[int, Any, Any]:
        """The call's key and, if this rank can make them alone, its prepared call and plan."""
        collective, rank, size = given.collective, self.ring.rank, self.ring.size
        requests.check_options(given, size)
        example = operands.source or (operands.target if collective.from_root else None)
        device, ordinals = operands.device, self._ordinals.get(operands.device, ())
        shape, dtype = ((), None) if example is None else (example.data.shape, example.data.dtype)
        form = ARRAY if operands.source is None else operands.source.form
        key = key_of(given, dtype, len(shape), form)
        if device not in (None, CPU):
            key = mix(key, hash((device, ordinals)))
        is_placed = device == CPU or ordinals[rank : rank + 1] == (operands.ordinal,)
        if dtype is None or not (is_placed and operands.fits) or operands.units:
            return key, None, None
        # A bad `out` is refused once the root's array is known.
        with suppress(*() if operands.source else (TypeError, ValueError)):
            if operands.source is None:
                shape = input_shape(given, shape, size)
            prepared = self.cache.get(key)
            if prepared is None or prepared.dtype != dtype.newbyteorder("="):
                request = requests.check(given, (shape, dtype, form), device, rank, size)
                prepared = self._preparer.prepare(given, request, ordinals)
                self._preparer.keep(key, prepared, given.op)
            return key, prepared, self._plan(prepared, shape, given.counts)
        return key, None, None

    def _plan(self, prepared: PreparedCall, shape: Shape, counts: Any) -> RoutedCall | None:
        """None if the lengths do not fit."""
        last: Any = prepared.memo.get("plan")
        if last is not None and last[:2] == (shape, counts):
            return last[2]
        plan = RoutedCall(prepared.routing, shape, counts)
        plan.request, plan.identity = prepared.request, prepared.memo.get("identity")
        if not prepared.routing.exchanges:
            plan.settle(prepared.collective, prepared.dtype, plan.request.reduction)
        if plan.signature == NO_PLAN:
            return None
        prepared.memo["plan"] = shape, counts, plan
        return plan

    def _negotiate(self, key: int, given: Arguments, operands: Operands) -> Any:
        """Compare the ranks' requests, and run the call that they turn out to agree on."""
        agreement, name = self._agreement, given.collective.name
        try:
            own = self._check(given, operands)
        except Exception as error:
            agreement.reject(name, error, has_entered=True)
        request, everyone = agreement.compare(own)
        assert request.shape is not None
        if request.reduction and all(isinstance(each.number, int) for each in everyone):
            return self._reduce_ints(given, operands, request, everyone)
        ordinals: tuple[int | None, ...] = ()
        if request.device != CPU:
            before = self._ordinals.get(request.device, (None,) * self.ring.size)
            pairs = zip(everyone, before, strict=True)
            ordinals = tuple(old if new.ordinal is None else new.ordinal for new, old in pairs)
            self._ordinals[request.device] = ordinals
        announced = mix(key, request.kind(ordinals))
        prepared = self.cache.get(announced)
        prepared = prepared or self._preparer.prepare(given, request, ordinals)
        self._preparer.keep(announced, prepared, given.op)
        if given.x is None and given.out is None:
            self._preparer.keep(key, prepared, given.op)
        converts = request.dtype != own.dtype or not operands.fits
        if operands.source and converts and prepared.routing.has_input:
            try:
                data = self.promotion.convert(operands.number, prepared.dtype)
            except OverflowError as error:
                agreement.reject(name, error, has_entered=True)
            operands.source = operands.source._replace(data=data)
        counts = given.counts or (request.counts if given.collective.from_root else None)
        plan = self._plan(prepared, request.shape, counts)
        assert plan is not None
        if (result := self._attempt(prepared, plan, given, operands)) is MISS:
            agreement.compare(own)  # Raises: only a rank with a bad argument gives up now.
            raise RuntimeError(f"the ranks made different plans for {request}")
        return result

    def _reduce_ints(
        self, given: Arguments, operands: Operands, request: Request, everyone: list[Request]
    ) -> Any:
        assert request.reduction is not None
        sources = given.collective.sources(self.ring.rank, self.ring.size, request.root or 0)
        result: int | None
        if sources:
            result = numbers.reduced([everyone[rank].number for rank in sources], request.reduction)
        else:
            result = None if given.collective.to_root else numbers.identity(request.reduction)
        if operands.target is None or result is None:
            return result
        try:
            check_out(operands.target, np.dtype(np.int64), ())
            operands.target.data[...] = result
        except (OverflowError, TypeError, ValueError) as error:
            raise InStep(error) from None  # The call is over for the others.
        return given.out

    def _attempt(
        self, prepared: PreparedCall, plan: RoutedCall, given: Arguments, operands: Operands
    ) -> Any:
        """The call's result, or MISS if some rank proposed another."""
        if prepared.routing.exchanges and not self._exchange_notes(prepared, plan):
            return MISS
        source, target, model = operands.source, operands.target, operands.model
        try:
            check_out(target, prepared.dtype, plan.shape, prepared.request.device)
            if given.expected not in (None, plan.rows):
                raise ValueError(f"the counts are {plan.rows}, not {given.expected}")
        except (TypeError, ValueError) as error:
            self._agreement.reject(given.collective.name, error, has_entered=True)
        if prepared.request.device != CPU:
            result = self._attempt_on_device(prepared, plan, operands)
        else:
            backend: Backend = self.channel
            kernel: Any = self.channel.attempt
            if not prepared.memo["on_channel"]:
                if not self.channel.agree(plan.signature):
                    return MISS
                backend, kernel = self._choose(prepared, plan.call)
            x = source.data if source is not None and plan.sends else None
            result = None if plan.shape is None or target is None else target.data
            if plan.shape is not None and target is None:
                dtype = prepared.new_dtype() if prepared.new_dtype else prepared.dtype
                result = backend.memory.empty(plan.shape, dtype)
            if not layout.run(plan, backend, backend.memory, kernel, x, result):
                return MISS
        if result is not None and result is not MISS:
            form = prepared.request.form
            result = given.out if target is not None else arrays.present(result, model, form)
        return (result, plan.rows[:]) if given.return_counts and result is not MISS else result

    def _exchange_notes(self, prepared: PreparedCall, plan: RoutedCall) -> bool:
        call = replace(prepared.memo["notes"], signature=plan.signature ^ COUNTS_STAGE)
        told = np.array(plan.told if call.collective.splits else plan.told[:NOTE_WORDS], WORD)
        if not self.channel.attempt(call, told, heard := np.empty(len(plan.heard), WORD)):
            return False
        plan.heard = heard.tolist()
        return plan.settle(prepared.collective, prepared.dtype, None)

    def _attempt_on_device(
        self, prepared: PreparedCall, plan: RoutedCall, operands: Operands
    ) -> Any:
        devices, started = self.devices, len(self.backends.started)
        with devices.timeline.turn:
            if not self.channel.agree(plan.signature):
                return MISS
            try:
                backend = self.backends.ensure(prepared.request.device)
                if len(self.backends.started) != started:  # The barrier has more to do now.
                    self.cache.clear()
                backend.place(prepared.memo["ordinals"])
            except UnavailableError as error:
                raise InStep(error) from None
            chosen, kernel = self._choose(prepared, plan.call)
            if prepared.new_dtype:
                plan.call = replace(plan.call, dtype=prepared.new_dtype())
            arguments = operands.source, operands.target, operands.model
            return devices.run(plan, backend, kernel if chosen is backend else None, *arguments)

    def _choose(self, prepared: PreparedCall, call: Call) -> tuple[Backend, layout.Kernel]:
        """The backend that runs `call` once the ranks have agreed, and its kernel."""
        if "runner" not in prepared.memo:
            device = prepared.request.device
            try:
                choice = self.backends.choose(call.collective, device, call.dtype, call.reduction)
            except UnavailableError as error:
                raise InStep(error) from None
            backend = self.backends.started[choice.backend]
            method = getattr(backend, call.collective.name)

            def kernel(call: Call, x: Any, out: Any) -> bool:
                method(call, x, out)
                return True

            prepared.memo["runner"] = backend, kernel
        return prepared.memo["runner"]

    def _after_barrier(self) -> None:
        hosts = (self.channel, self.backends.started["reference"])
        others = [each for each in self.backends.started.values() if each not in hosts]
        if others := [each for each in others if hasattr(each, BARRIER.name)]:
            call = barrier_call(self.ring.size, _BARRIER_SIGNATURE)
            for backend in others:
                backend.barrier(call, None, None)  # type: ignore[attr-defined]
        else:
            self._keep_meeting(_BARRIER_KEY, _BARRIER, BARRIER)

    def _keep_meeting(self, key: int, request: Request, step: Collective) -> None:
        if self.cache.get(key) is None:
            self._preparer.keep(key, self._preparer.prepare_barrier(request), step)
