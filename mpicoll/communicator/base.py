"""What each group of a Communicator's calls works with."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..calls import many, service
from ..calls.engine import Engine


class Base:
    def __init__(self, engine: Engine) -> None:
        self._service = service.Service(engine)
        self._engine = engine
        self._ring = engine.ring
        self._stream = self._service.stream
        self._messages = self._service.messages
        self._many = many.Many(engine)
        self._replay = engine.shortcuts.replay
        self._replay_message = engine.shortcuts.exchange

    def _in_order(self, async_op: bool, function: Callable[..., Any], *arguments: Any) -> Any:
        if async_op:
            return self._stream.submit(partial(function, *arguments))
        return self._stream.call(function, *arguments)
