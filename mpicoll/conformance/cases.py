"""A case: one way of making one call, and the seeded inputs that go with it."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from ..collectives import ALLREDUCE, ALLTOALLV, COLLECTIVES, Collective, Shape
from ..dtypes import COMPLEXES, FLOATS, REDUCIBLE, REDUCTIONS, DType, ReductionName
from ..reductions import identity
from . import inputs, oracle

MANY = "allreduce_many"
MESSAGES = ("send", "sendrecv")
"""Each rank sends to the next and receives from the one before; "send" stands for recv too."""
CALLS = (*COLLECTIVES, MANY, *MESSAGES)
LOCATIONS, EXACT_SUMS = ("minloc", "maxloc"), ("exact_sum", "exact_dot")
COMPOSITE_DTYPES = dict.fromkeys(LOCATIONS, REDUCTIONS["min"])
COMPOSITE_DTYPES |= dict.fromkeys(EXACT_SUMS, (*FLOATS, *COMPLEXES))
"""The calls that mpicoll builds from allreduces, with the dtypes that they take."""
ALL_CALLS = (*CALLS, *COMPOSITE_DTYPES)

DTYPES: dict[str, DType] = {
    **{str(dtype): dtype for dtype in REDUCIBLE},
    "datetime64": np.dtype("datetime64[ns]"),
    "str": np.dtype("U3"),
    "record": np.dtype([("weight", "f4"), ("label", "i2"), ("flag", "u1")]),
}

_MESSAGE = Collective("message", None, float)
_FEW = 8
_ROUNDS = {"once": 1, "repeated": 5, "async": 3}


@dataclass(frozen=True)
class Case:
    """A call and how it is made. It means the same on any number of ranks."""

    call: str
    dtype: str = "float32"
    op: ReductionName = "sum"
    shape: Shape = (67,)
    """Of one rank's block. An input that is split has a block for each rank along `axis`."""
    axis: int = 0
    concat_axis: int | None = None
    """Of an alltoall that splits along `axis` and joins along another."""
    root: int = 0
    """Modulo the rank count."""
    layout: str = "contiguous"
    """One of `layouts.LAYOUTS`, or "mixed" for another on each rank, array and round."""
    out: str = "given"
    """Or "new", "in-place" or "overlapping"."""
    memory: str = "private"
    """Or from `comm.empty`: "shared", "shared-x", "shared-out", or "shared-on-even-ranks"."""
    mode: str = "once"
    """Or "repeated" with fresh values, or "async" with several calls in flight."""
    ring: str = "world"
    """Or "halves", "reversed" or "odd-even"."""
    chunks: str = "usual"
    """Or "small", on a ring whose chunks are shrunk."""

    @cached_property
    def id(self) -> str:
        """Call, dtype, op and shape, then whatever is not the default. Safe to type in a shell."""
        words = [self.call]
        if self.call != "barrier":
            words += [self.dtype, *([self.op] if self.collective.reduces else [])]
            words.append("x".join(map(str, self.shape)) or "0d")
        for field in fields(self)[4:]:
            if (value := getattr(self, field.name)) != field.default:
                words.append(f"{field.name}={value}")
        return "/".join(words)

    @property
    def collective(self) -> Collective:
        """The declaration that the call's shapes follow."""
        return ALLREDUCE if self.call == MANY else COLLECTIVES.get(self.call, _MESSAGE)

    @property
    def rounds(self) -> int:
        """How many calls it makes."""
        return _ROUNDS[self.mode]


class Setting:
    """A case on a number of ranks: every rank's arguments, which any rank can work out."""

    def __init__(self, case: Case, size: int, seed: int = 0) -> None:
        self.case = case
        self.size = size
        self.collective = case.collective
        self.dtype = DTYPES[case.dtype]
        self.root = case.root % size
        self._seed = zlib.crc32(f"{seed} {case.id}".encode())

    def rows(self, source: int, dest: int) -> int:
        """The length along the axis of the block that `source` has for `dest`."""
        length = self.case.shape[self.case.axis] if self.case.shape else 1
        alike = self.collective.reduces or self.case.concat_axis is not None
        return self._varied(length, 3 * source * (not alike) + dest * self.collective.splits)

    def _varied(self, length: int, place: int) -> int:
        return length * ((self._seed + place) % 4) // 2 if self.collective.uneven else length

    def _from_sources(self, shape: Shape, sources: Iterable[int]) -> Shape:
        """`shape`, with the length that the blocks of `sources` have along `concat_axis`."""
        lengths, axis = list(shape), self.case.concat_axis
        if axis is not None:
            lengths[axis] = sum(self._varied(shape[axis], 3 * source + 1) for source in sources)
        return tuple(lengths)

    def counts(self, rank: int) -> list[int] | None:
        """The `counts` argument of `rank`."""
        has_input = rank == self.root or not self.collective.from_root
        if self.collective.uneven and self.collective.splits and has_input:
            return [self.rows(rank, dest) for dest in range(self.size)]
        return None

    def input_shape(self, rank: int) -> Shape | None:
        """The shape of the input of `rank`, if it has one."""
        if self.collective.from_root and rank != self.root:
            return None
        if not (self.case.shape or self.collective.splits):
            return ()
        dests = range(self.size if self.collective.splits else 1)
        shape = self.with_rows(sum(self.rows(rank, dest) for dest in dests))
        return self._from_sources(shape, [rank])

    def result_shape(self, rank: int) -> Shape | None:
        """The shape of the result of `rank`, if it gets one."""
        if not self.collective.sources(rank, self.size, self.root) and (
            self.collective.to_root or identity(self.case.op, self.dtype) is None
        ):
            return None
        if not (self.collective.splits or self.collective.joins):
            return () if self.case.call in EXACT_SUMS else self.case.shape
        if self.case.concat_axis is not None:
            return self._from_sources(self.with_rows(self.rows(0, rank)), range(self.size))
        sources = range(self.size) if self.collective.joins else [self.root]
        return self.with_rows(sum(self.rows(source, rank) for source in sources))

    def with_rows(self, rows: int) -> Shape:
        """The block's shape, with another length along the axis."""
        shape = list(self.case.shape or (1,))
        shape[self.case.axis] = rows
        return tuple(shape)

    def values(self, rank: int, round: int) -> Any:
        """The input of `rank`, or None."""
        shape = self.input_shape(rank)
        if shape is None or self.case.call == "barrier":
            return None
        # Among many edge values there is always a NaN, which would be the whole of an exact sum.
        edges = self.case.call not in EXACT_SUMS or prod(shape) < _FEW
        return inputs.values(shape, self.dtype, rank, self._seed + round, edges=edges)

    def serial_indices(self, round: int) -> np.ndarray:
        """The second result of minloc or maxloc."""
        everyone = [self.values(each, round) for each in range(self.size)]
        return oracle.extreme_ranks(everyone, self.case.call[:3])

    def serial_result(self, rank: int, round: int) -> Any:
        """What `rank` must get, by the serial oracle."""
        if self.case.call in MESSAGES:
            return self.values((rank - 1) % self.size, round)
        everyone = [self.values(each, round) for each in range(self.size)]
        if self.case.call in LOCATIONS:
            return oracle.reduced(everyone, self.case.call[:3])
        if self.case.call in EXACT_SUMS:
            terms = np.concatenate([each.reshape(-1) for each in everyone])
            is_dot = self.case.call == "exact_dot"
            return oracle.exact_sum(oracle.reduced([terms] * (1 + is_dot), "prod"))
        counts: Any = self.counts(self.root)
        if self.collective is ALLTOALLV:
            counts = [self.counts(each) for each in range(self.size)]
        name, case = self.collective.name, self.case
        axes: Any = {"axis": case.axis, "concat_axis": case.concat_axis}
        return oracle.results(name, everyone, op=case.op, root=self.root, counts=counts, **axes)[
            rank
        ]
