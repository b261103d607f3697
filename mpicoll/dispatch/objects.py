"""Collectives of Python objects: pickles, moved as strings of bytes."""

import pickle
from collections.abc import Callable, Sequence
from pickle import loads
from typing import Any, NoReturn

import numpy as np

from ..collectives import ALLGATHERV, ALLTOALLV, BROADCAST, GATHERV, SCATTERV, Collective
from ..kernels.strings import BYTE, Carrier
from ..transport.ring import Ring
from .composites import stay_in_step

_PROTOCOL = pickle.HIGHEST_PROTOCOL

BROADCAST_OBJECT = BROADCAST.step_of("broadcast_object", private=True, uneven=True, joins=True)
ALLGATHER_OBJECT = ALLGATHERV.step_of("allgather_object", private=True)
GATHER_OBJECT = GATHERV.step_of("gather_object", private=True)
SCATTER_OBJECT = SCATTERV.step_of("scatter_object", private=True)
ALLTOALL_OBJECT = ALLTOALLV.step_of("alltoall_object", private=True)
_FIRST_BLOCK = BROADCAST.step_of(BROADCAST_OBJECT.name, private=True)
_BLOCK_BYTES, _LENGTH_BYTES = 4096, 8


def with_first_block(ring: Ring, run: Callable[..., Any], carry: Carrier) -> Carrier:
    """Between hosts a step costs more than a block does, so a short broadcast takes only one."""

    def carry_between_hosts(collective: Collective, data: bytes, root: Any, counts: Any) -> Any:
        if collective is not BROADCAST_OBJECT:
            return carry(collective, data, root, counts)
        told = len(data).to_bytes(_LENGTH_BYTES) + data[: _BLOCK_BYTES - _LENGTH_BYTES]
        x, shared_errors = np.frombuffer(told.ljust(_BLOCK_BYTES), BYTE), ring.shared_errors
        try:
            block = run(_FIRST_BLOCK, x, None, None, root).data
            if (end := _LENGTH_BYTES + int.from_bytes(block[:_LENGTH_BYTES])) <= _BLOCK_BYTES:
                return [block[_LENGTH_BYTES:end]] * ring.size
            return carry(collective, data, root, counts)
        except BaseException as error:
            stay_in_step(ring, shared_errors, error)
            raise

    return carry_between_hosts


class Objects:
    def __init__(
        self, rank: int, size: int, carry: Carrier, reject: Callable[[str, Exception], NoReturn]
    ) -> None:
        self._rank, self._size, self._carry, self._reject = rank, size, carry, reject

    def broadcast(self, value: Any, root: Any) -> Any:
        if root != self._rank:
            return loads(self._carry(BROADCAST_OBJECT, b"", root, None)[root])
        self._carry(BROADCAST_OBJECT, self._dump(BROADCAST_OBJECT, value), root, None)
        return value

    def gather(self, collective: Collective, value: Any, root: Any) -> Any:
        pickles = self._carry(collective, self._dump(collective, value), root, None)
        return pickles and [*map(loads, pickles)]

    def scatter(self, values: Any, root: Any) -> Any:
        data, counts = (
            self._dump_each(SCATTER_OBJECT, values) if root == self._rank else (b"", None)
        )
        return loads(self._carry(SCATTER_OBJECT, data, root, counts)[root])

    def alltoall(self, values: Any) -> Any:
        data, counts = self._dump_each(ALLTOALL_OBJECT, values)
        return [*map(loads, self._carry(ALLTOALL_OBJECT, data, None, counts))]

    def _dump(self, collective: Collective, value: Any) -> bytes:
        try:
            return pickle.dumps(value, _PROTOCOL)
        except Exception as error:
            refusal = TypeError(f"the object cannot be pickled: {error}")
            refusal.__cause__ = error
        self._reject(collective.name, refusal)

    def _dump_each(self, collective: Collective, values: Any) -> tuple[bytes, list[int]]:
        if type(values) is not list and not _is_sequence(values):
            who = "the root" if collective.from_root else "each rank"
            refusal = TypeError(f"{who} needs a list, got {type(values).__name__}")
            self._reject(collective.name, refusal)
        if len(values) != self._size:
            found = f"got {len(values)} objects for {self._size} ranks"
            self._reject(collective.name, ValueError(found))
        pickles = [self._dump(collective, value) for value in values]
        return b"".join(pickles), [*map(len, pickles)]


def _is_sequence(values: Any) -> bool:
    return isinstance(values, Sequence | np.ndarray) and getattr(values, "ndim", 1) != 0
