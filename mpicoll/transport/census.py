"""Asking a ring's ranks where they are, for a report on a stall.

Many ranks are asked in groups, each through its first. A rank that is outside mpicoll cannot
answer, so its group is divided and asked anew.
"""

import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

ANSWER_TIME = 0.5
_ASK, _ANSWER = KINDS = ("ask", "answer")


class Answer(NamedTuple):
    calls: int
    activity: str
    shares_stall: bool
    """Whether it has been waiting on the ring for about as long as the rank that asks."""


class Inquiry:
    """One round of asking. Ranks that have no entry in `answers` at its end are silent."""

    def __init__(self, waited: float, asker: tuple[int, int] | None) -> None:
        self.waited = waited
        self.asker = asker
        """The rank that this is done for, and its number for the inquiry."""
        self.answers: dict[int, Answer] = {}
        self.awaited: dict[int, tuple[Sequence[int], float]] = {}
        """For the first of each group, the rest of it and when to give up on that first."""
        self.is_over = False


class Census:
    def __init__(self, rank: int, radix: int, tell: Callable[..., None]) -> None:
        """`tell(ranks, kind, *content)` sends notices. A `radix` of 0 asks all at once."""
        self._rank = rank
        self._radix = radix
        self._tell = tell
        self._numbers = count()
        self.under_way: dict[int, Inquiry] = {}

    def ask(
        self, ranks: Sequence[int], waited: float, asker: tuple[int, int] | None = None
    ) -> Inquiry:
        """Begin to ask `ranks`, for a rank that has `waited` so many seconds."""
        inquiry, number = Inquiry(waited, asker), next(self._numbers)
        self._divide(inquiry, number, ranks)
        self.under_way[number] = inquiry
        return inquiry

    def hear(self, sender: int, kind: str, content: Any, own: Callable[[float], Answer]) -> None:
        """Act on a notice of one of the KINDS. `own(waited)` is this rank's answer."""
        if kind == _ASK:
            number, rest, waited = content
            self._tell([sender], _ANSWER, number, {self._rank: own(waited)}, not rest)
            if rest:
                self.ask(rest, waited, (sender, number))
        elif (inquiry := self.under_way.get(content[0])) is not None:
            _, answers, is_whole = content
            inquiry.answers |= answers
            if is_whole:
                inquiry.awaited.pop(sender, None)
            elif sender in inquiry.awaited:
                rest = inquiry.awaited[sender][0]
                # Time enough for it to meet silence at every level below.
                deadline = time.monotonic() + ANSWER_TIME * (len(rest).bit_length() + 1)
                inquiry.awaited[sender] = rest, deadline

    def advance(self) -> None:
        """Pass over ranks that are silent, and end the inquiries that wait for nobody."""
        now = time.monotonic()
        for number, inquiry in tuple(self.under_way.items()):
            for first, (rest, deadline) in tuple(inquiry.awaited.items()):
                if now >= deadline:
                    self._divide(inquiry, number, rest)
                    del inquiry.awaited[first]
            if not inquiry.awaited:
                if inquiry.asker is not None:
                    rank, theirs = inquiry.asker
                    self._tell([rank], _ANSWER, theirs, inquiry.answers, True)
                inquiry.is_over = True
                del self.under_way[number]

    def _divide(self, inquiry: Inquiry, number: int, ranks: Sequence[int]) -> None:
        length = max(-(-len(ranks) // self._radix), 1) if self._radix else 1
        for start in range(0, len(ranks), length):
            first, rest = ranks[start], ranks[start + 1 : start + length]
            inquiry.awaited[first] = rest, time.monotonic() + ANSWER_TIME
            self._tell([first], _ASK, number, rest, inquiry.waited)
