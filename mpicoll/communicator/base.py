"""What each group of a Communicator's calls works with."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..arrays import is_on_device
from ..arrays.frameworks import known
from ..arrays.memory import HOST
from ..collectives import BARRIER
from ..dispatch import service
from ..dispatch.arguments import Arguments
from ..dispatch.engine import Engine
from ..dispatch.fusion import Fusion
from ..dispatch.objects import Objects, with_first_block
from ..dispatch.stream import BegunWork, Stream
from ..dispatch.work import FinishedWork, Work
from ..kernels.channel import Early


class Base:
    def __init__(self, engine: Engine) -> None:
        self._service = service.Service(engine)
        self._engine = engine
        self._ring = engine.ring
        self._stream = stream = self._service.stream
        accelerate = engine.channel.accelerate
        self._run = accelerate(partial(_run_blocking, stream, engine), engine.cache, in_turn=False)
        """Runs the collective with these `Arguments`."""
        self._run_for_mpi = self._run
        """The same for mpi4py's calls, under a name that the profile can wrap."""
        early = self._early(partial(FinishedWork, stream))
        self._queue = accelerate(partial(_queue, stream, engine), engine.cache, False, early)
        """`_run`, in the background."""

    @cached_property
    def _fusion(self) -> Fusion:
        return Fusion(self._engine)

    @cached_property
    def _objects(self) -> Objects:
        reject: Any = partial(self._stream.call, self._engine.reject)
        carry = self._engine.channel.carrier(self._run)
        if len(set(self._ring.hosts)) > 1:
            carry = with_first_block(self._ring, self._run, carry)
        return Objects(self._ring.rank, self._ring.size, carry, reject)

    def _beginner(self, finished: Callable[[Any], Any], most_bytes: int) -> Callable[..., Any]:
        """Like `_queue`, but it gives back the arguments of a call that compiled code cannot begin.

        For one that ends at once, it gives `finished(result)`.
        """
        engine, early = self._engine, self._early(finished)._replace(most_bytes=most_bytes)
        return engine.channel.accelerate(lambda *arguments: arguments, engine.cache, False, early)

    def _early(self, finished: Callable[[Any], Any]) -> Early:
        resume, complete = (partial(f, self._stream, self._engine) for f in (_resume, _complete))
        return Early(finished, resume, complete, partial(_failed, self._stream))

    def _in_order(
        self, async_op: bool, values: tuple[Any, ...], function: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Run or queue a call whose array arguments are `values`."""
        if async_op:
            return self._submit(partial(function, *arguments), values)
        return self._stream.call(function, *arguments)

    def _submit(self, function: Callable[[], Any], values: Any, nests: bool = False) -> Any:
        return _submit(self._stream, self._engine, function, values, nests)


def _submit(stream: Stream, engine: Engine, function: Any, values: Any, nests: bool) -> Any:
    if any_on_device(values):
        return engine.devices.streams.submit(stream, function, values, nests)
    return stream.submit(function, None, nests)


def _for_later(engine: Engine, arguments: tuple[Any, ...]) -> Callable[[], Any]:
    """The call, with its options as they are now."""
    if len(arguments) > 4:
        arguments = Arguments(*arguments).by_value()
    return partial(engine.run, *arguments)


def _queue(stream: Stream, engine: Engine, *arguments: Any) -> Any:
    function = _for_later(engine, arguments)
    for value in (values := arguments[1:3] + arguments[7:8]):
        if value is not None and type(value) is not np.ndarray:
            return _submit(stream, engine, function, values, False)
    return stream.submit(function)


def _resume(stream: Stream, engine: Engine, *arguments: Any) -> Any:
    work: Work[Any] = BegunWork(stream, engine.channel.is_offer_met)
    return stream.append(_for_later(engine, arguments), work, True)


def _complete(stream: Stream, engine: Engine, *arguments: Any) -> Any:
    stream.run_until(work := stream.submit(_for_later(engine, arguments)))
    return work


def _failed(stream: Stream, error: Exception) -> Work[Any]:
    (work := Work[Any](stream))._finish(None, error)
    return work


def _run_blocking(stream: Stream, engine: Engine, *arguments: Any) -> Any:
    result = stream.call(engine.run, *arguments)
    if arguments[0] is BARRIER:
        stream.raise_unseen()
    return result


def any_on_device(values: Any) -> bool:
    """Whether any is a device array, a list with one, or the Work that makes one."""
    for value in values:
        if value is None or type(value) is np.ndarray:
            continue
        try:
            if (framework := known.get(type(value))) is not None:
                found = not framework.on_host(value)
            elif isinstance(value, list | tuple):
                found = any_on_device(value)
            elif isinstance(value, Work):
                found = getattr(value, "memory", HOST) is not HOST
            else:
                found = is_on_device(value)
        except Exception:
            continue  # The call will find the same, and tell the other ranks.
        if found:
            return True
    return False
