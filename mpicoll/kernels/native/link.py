"""Setting up the compiled message engine for a ring that has a segment."""

import ctypes
import inspect
import pickle
from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from typing import Any

import numpy as np

from ...transport.cores import MISS, Core, Front
from ...transport.family import mpi_function
from ...transport.layouts import CODES, DTYPES, FIRST_CODE, MOST_AXES
from ...transport.threads import uses_mpi
from ...transport.transfers import BUCKETS, OBJECT_FIELDS, Transfer
from . import library, tensors
from .mail_records import (
    SPARES,
    MessageKit,
    NativeBox,
    NativePeer,
    NativeTransfer,
    PipeState,
    pipe_area,
)
from .records import WORD, words_of
from .segment import Segment

_STREAMED_BYTES = 16 << 20
_LEAST_FRAGMENT_BYTES = 8 << 10
_ITEMSIZES = np.array([dtype.itemsize for dtype in DTYPES], np.int64)
_CONSTANTS = {
    **{"none": None, "true": True, "false": False, "miss": MISS, "ellipsis": ...},
    **{"ndarray": np.ndarray, "copy": np.ndarray.copy},
    **{"codes": CODES, "dtypes": DTYPES, "new_tuple": tuple.__new__, "unpickle": pickle.loads},
    **{"messages_name": "_messages", "transfer_name": "_transfer", "exception": Exception},
    "as_scalars": (None, itemgetter(()), np.ndarray.item),
}
_STEPS = ("post_transfer", "withdraw_transfer", "advance_transfers", "await_transfer")
_MPI_FUNCTIONS = ("Isend", "Issend", "Irecv", "Test", "Improbe", "Imrecv")

# From CPython's stable ABI.
_T_OBJECT, _T_LONGLONG = 6, 17
_TP_DEALLOC, _TP_MEMBERS = 52, 72


def _struct(*kinds: type) -> Any:
    fields = [(f"field{n}", kind) for n, kind in enumerate(kinds)]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


@cache
def _transfer_type() -> Any:
    """A Python type whose objects are `NativeTransfer` records, with those fields."""
    text, number, pointer = ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p
    names = list(inspect.get_annotations(Transfer))
    members = (_struct(text, number, ctypes.c_ssize_t, number, text) * (len(names) + 1))()
    for n, name in enumerate(names):
        kind = _T_OBJECT if name in OBJECT_FIELDS else _T_LONGLONG
        members[n] = name.encode(), kind, getattr(NativeTransfer, name).offset
    slots = (_struct(number, pointer) * 3)(
        (_TP_DEALLOC, library.load().entry("drop_transfer")),
        (_TP_MEMBERS, ctypes.addressof(members)),
    )
    spec = _struct(text, number, number, ctypes.c_uint, pointer)(
        b"mpicoll.Transfer", ctypes.sizeof(NativeTransfer), 0, 0, ctypes.addressof(slots)
    )
    make = ctypes.PYFUNCTYPE(ctypes.py_object, pointer)(("PyType_FromSpec", ctypes.pythonapi))
    made = make(ctypes.addressof(spec))
    # The type goes on pointing at the names, even while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((members, spec, made)))
    return made


class CompiledCore(Core):
    spins = True

    def __init__(self, segment: Segment) -> None:
        group, ring = segment.group, segment.group.ring
        super().__init__(ring, box := NativeBox())
        self._segment = segment
        self._kept: list[object] = []
        self.new_transfer = _transfer_type()
        area = pipe_area(group.size, ring.settings.chunk)
        for name in area._fields[:-1]:
            setattr(box, name, getattr(area, name))
        box.least_fragment = _LEAST_FRAGMENT_BYTES
        box.streamed_bytes = 16 * ring.settings.chunk(_STREAMED_BYTES // 16)
        box.host, box.state = ctypes.addressof(segment.host), ring.state.buffer_info()[0]
        box.ended = id(self.ended)
        box.posted, box.unclaimed = self._zeros(BUCKETS + 1), self._zeros(BUCKETS)
        box.active, box.borrowers = self._zeros(ring.size), self._zeros(SPARES)
        box.peers = self._zeros(ring.size * ctypes.sizeof(NativePeer) // WORD)
        box.pipe_states = self._zeros(group.size * ctypes.sizeof(PipeState) // WORD)
        self._peers = (NativePeer * ring.size).from_address(box.peers)
        local_ranks = np.full(ring.size, -1, np.int64)
        local_ranks[list(group.ranks)] = range(group.size)
        box.local_ranks, box.ring_ranks = self._keep(local_ranks), self._keep(group.ranks)
        places = [(segment.pipes_of(r), segment.bell_of(r)) for r in range(group.size)]
        box.areas = self._keep(places)
        self._kit = MessageKit(**{name: id(value) for name, value in _CONSTANTS.items()})
        self._kit.itemsizes, self._kit.transfer_type = _ITEMSIZES.ctypes.data, id(self.new_transfer)
        self._kit.new_array = tensors.numpy_function(tensors.NEW_FROM_DESCR)
        self._kit.last_code = FIRST_CODE
        self._kit.shape = self._zeros(MOST_AXES)
        box.kit = ctypes.addressof(self._kit)
        self._bind = partial(library.load().bind, owner=words_of(box))
        self.survey, self.clear = self._bind("survey_transfers"), self._bind("clear_transfers")
        self.attend = self._bind("attend_transfers")
        steps = list(map(self._bind, _STEPS))
        box.has_remote = group.size < ring.size
        self._takes_turns = box.has_remote and not ring.family.threaded
        if box.has_remote:
            self._reach_mpi(box)
        self.post, self.withdraw, self.advance, self.wait = (
            map(uses_mpi, steps) if self._takes_turns else steps
        )

    def peer(self, rank: int) -> Any:
        return self._peers[rank]

    def request_of(self, transfer: Transfer) -> Any:
        return self.ring.family.MPI.Request.fromhandle(transfer.request)

    def serve_calls(self, front: Front) -> None:
        if not self._takes_turns:
            self._kept.append(front)
            for name, value in front._asdict().items():
                setattr(self._kit, name, id(value))
            calls = map(self._bind, ("exchange", "exchange_pickles", "plain_result", "probe"))
            self.exchange, self.exchange_pickles, self.plain_result, self.probe = calls
            self.is_plainly_done = self._bind("is_plainly_done")

    def _reach_mpi(self, box: NativeBox) -> None:
        family = self.ring.family
        self._kept.append(status := family.MPI.Status())
        box.status, box.communicator = family.MPI._addressof(status), family.mpi.handle
        box.mpi_byte, box.any_source = family.MPI.BYTE.handle, family.MPI.ANY_SOURCE
        box.mpi_addresses = self._keep(list(map(self.address_of, range(box.size))))
        for name in _MPI_FUNCTIONS:
            setattr(box, name.lower(), mpi_function(family.MPI, name))

    def _zeros(self, words: int) -> int:
        return self._keep(np.zeros(words, np.int64))

    def _keep(self, words: Any) -> int:
        self._kept.append(array := np.asarray(words, np.int64))
        return int(array.ctypes.data)


def open_pipes(segment: Segment) -> None:
    """Have the ring's messages run in compiled code, and go through the segment where they can."""
    group = segment.group
    has_mail: Callable[[], bool] | None = None
    if group.size == group.ring.size:
        has_mail = partial(bool, ctypes.c_int64.from_address(segment.pipes_of(group.rank)))
    group.ring.mailbox.use(partial(CompiledCore, segment), has_mail)
