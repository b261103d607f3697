"""Lengths that a program learns only when it runs, so that it serves a whole size class.

A `Length` is a sum of multiples of unknowns. An unknown is a word of the call, or the quotient of
two lengths. Each has an upper bound, by which buffers are sized.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np

from ...backend import Call
from ...collectives import BARRIER, Collective
from ...dtypes import BOOL, DType
from ..native.programs import BLOCK, HEAD_WORDS, IN_PLACE, ONE
from ..routing import PART_WORDS, RECEIVE_START, SEND_START


@dataclass(slots=True, eq=False)
class Unknown:
    most: int
    source: int | None
    """As a `programs.Term` has it, or None for a quotient."""
    dividend: "Amount" = 0
    divisor: "Amount" = 1
    serial: int = field(default_factory=count().__next__)
    """Greater than that of any unknown that it depends on."""


@dataclass(slots=True)
class Length:
    constant: int
    factors: dict[Unknown, int]

    def __add__(self, other: "Amount") -> "Amount":
        if isinstance(other, int):
            return Length(self.constant + other, self.factors)
        factors = self.factors.copy()
        for unknown, factor in other.factors.items():
            if total := factors.pop(unknown, 0) + factor:
                factors[unknown] = total
        constant = self.constant + other.constant
        return Length(constant, factors) if factors else constant

    def __mul__(self, scale: int) -> "Amount":
        factors = {unknown: factor * scale for unknown, factor in self.factors.items()}
        return Length(self.constant * scale, factors) if scale else 0

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Amount") -> "Amount":
        return self + other * -1

    def __rsub__(self, other: int) -> "Amount":
        return self * -1 + other

    def __hash__(self) -> int:
        return hash((self.constant, frozenset(self.factors.items())))


Amount = int | Length


def _given(source: int, limit: int) -> Length:
    return Length(0, {Unknown(limit, source): 1})


IS_IN_PLACE = _given(IN_PLACE, 1)
"""1 if `out` is `x`, else 0."""


def input_of(seat: int) -> Length:
    """The address of the `x` of that rank of the host."""
    return _given(HEAD_WORDS + seat, 0)


def most(amount: Amount) -> int:
    """An upper bound."""
    if isinstance(amount, int):
        return amount
    terms = amount.factors.items()
    return amount.constant + sum(each.most * factor for each, factor in terms if factor > 0)


def quotient(dividend: Amount, divisor: Amount, limit: int | None = None) -> Amount:
    """Rounded down. The caller may know a better `limit` than its operands' bounds give."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    if divisor == 1 and limit is None:
        return dividend
    bound = most(dividend) // (divisor if isinstance(divisor, int) else 1)
    bound = bound if limit is None else min(bound, limit)
    return Length(0, {Unknown(bound, None, dividend, divisor): 1})


def ceiling(dividend: Amount, divisor: Amount, limit: int | None = None) -> Amount:
    """As `quotient`, but rounded up."""
    limit = limit if limit is None else min(limit, most(dividend))
    return quotient(dividend + divisor - 1, divisor, limit)


def rounded_up(amount: Amount, unit: int) -> Amount:
    return ceiling(amount, unit) * unit


def link(amounts: Sequence[Amount]) -> tuple[np.ndarray, np.ndarray]:
    """A program's words, which begin with `amounts`, and the `Term`s that fill in the lengths."""
    words = [each if isinstance(each, int) else 0 for each in amounts]
    open_words = [(index, each) for index, each in enumerate(amounts) if isinstance(each, Length)]
    unknowns: set[Unknown] = set()
    pending: list[Amount] = [length for _, length in open_words]
    while pending:
        if isinstance(length := pending.pop(), Length):
            for each in length.factors.keys() - unknowns:
                unknowns.add(each)
                pending += each.dividend, each.divisor
    sources = {each: each.source for each in unknowns if each.source is not None}
    terms: list[list[int]] = []

    def assign(target: int, amount: Amount, divisor: int = ONE) -> int:
        length = amount if isinstance(amount, Length) else Length(amount, {})
        if length.constant or not length.factors:
            terms.append([length.constant, ONE, 0, 0])
        terms.extend([factor, sources[each], 0, 0] for each, factor in length.factors.items())
        terms[-1][2:] = target, divisor
        return target

    def new_word(amount: Amount, divisor: int = ONE) -> int:
        words.append(0)
        return assign(len(words) - 1, amount, divisor)

    for each in sorted(unknowns - sources.keys(), key=lambda each: each.serial):
        sources[each] = new_word(
            each.dividend, ONE if each.divisor == 1 else new_word(each.divisor)
        )
    for index, length in open_words:
        assign(index, length)
    return np.array(words, np.int64), np.array(terms, np.int64)


class Stretch(NamedTuple):
    """A range of an array's elements."""

    start: Amount = 0
    length: Amount = 0


class Outline(NamedTuple):
    """A `Call` at any length of its size class. One that only moves data counts bytes."""

    collective: Collective
    dtype: DType
    reduction: str | None
    root: int
    sends: list[Stretch]
    receives: list[Stretch]
    block: Amount
    is_mapped: bool = False
    """Whether the ranks of this host can read each other's `x`."""

    @property
    def input_length(self) -> Amount:
        """Of a reduction."""
        return sum(self.sends[-1]) if self.collective.splits else self.block


def longest_in_class(call: Call) -> int:
    """The bytes of the longest block that has the `routing.size_class` of `call`."""
    nbytes = call.block * call.dtype.itemsize
    return max(nbytes, 1) if nbytes.bit_count() < 2 else (1 << nbytes.bit_length()) - 1


def outline(call: Call, rank: int) -> Outline:
    collective, size, longest = call.collective, len(call.sends), longest_in_class(call)
    dtype = call.dtype if call.reduction else BOOL
    block = 0 if collective is BARRIER else quotient(_given(BLOCK, longest), dtype.itemsize)

    def blocks(peers: range, are_distinct: bool, first_word: int) -> list[Stretch]:
        found = [Stretch()] * size
        for peer in peers:
            word, before = peer * PART_WORDS + first_word, peer * are_distinct
            if collective.uneven:
                start, length = _given(~word, before * longest), _given(~(word + 1), longest)
                found[peer] = Stretch(*(quotient(each, dtype.itemsize) for each in (start, length)))
            else:
                found[peer] = Stretch(block * before, block)
        return found

    sends = blocks(collective.destinations(rank, size, call.root), collective.splits, SEND_START)
    receives = blocks(collective.sources(rank, size, call.root), collective.joins, RECEIVE_START)
    return Outline(collective, dtype, call.reduction, call.root, sends, receives, block)
