"""What each group of a Communicator's calls works with."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..arrays import is_on_device
from ..arrays.memory import HOST
from ..dispatch import many, objects, service
from ..dispatch.engine import Engine
from ..dispatch.work import Work


class Base:
    def __init__(self, engine: Engine) -> None:
        self._service = service.Service(engine)
        self._engine = engine
        self._ring = engine.ring
        self._stream = self._service.stream
        self._many = many.Many(engine)
        self._objects = objects.Objects(engine, self._stream)
        self._replay = engine.shortcuts.replay

    def _in_order(
        self, async_op: bool, values: tuple[Any, ...], function: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Run or queue a call whose array arguments are `values`."""
        if async_op:
            return self._submit(partial(function, *arguments), values)
        return self._stream.call(function, *arguments)

    def _submit(self, function: Callable[[], Any], values: Any, nests: bool = False) -> Any:
        if any_on_device(values):
            return self._engine.devices.streams.submit(self._stream, function, values, nests)
        return self._stream.submit(function, None, nests)


def any_on_device(values: Any) -> bool:
    """Whether any is a device array, a list with one, or the Work that makes one."""
    for value in values:
        if value is None or type(value) is np.ndarray:
            continue
        try:
            if isinstance(value, list | tuple):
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
