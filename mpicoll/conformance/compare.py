"""Finding where a result differs from what was expected, and saying so."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import as_bytes
from ..dtypes import COMPLEXES, FLOATS, native


@dataclass(frozen=True)
class Fault:
    """Something that a rank found wrong."""

    what: str
    index: tuple[int, ...] | None = None
    """Of the first element that differs."""
    found: str | None = None
    expected: str | None = None
    rank: int | None = None
    """In the world."""
    round: int | None = None
    """Which of the case's calls it was, from 0, if it makes several."""
    traceback: str | None = None

    def __str__(self) -> str:
        text = self.what if self.round is None else f"in call {self.round + 1}, {self.what}"
        text = text if self.rank is None else f"rank {self.rank}: {text}"
        if self.index is not None:
            text += f", first at index {list(self.index)}"
        if self.found is not None:
            text += f": found {self.found}, expected {self.expected}"
        return text


def plain(array: Any) -> np.ndarray:
    """`array` in C order and this machine's byte order."""
    array = np.asarray(array)
    return np.asarray(array, native(array.dtype), order="C")


def unequal(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each element of two C-contiguous arrays, in a flat mask, whether its bytes differ."""
    word = min(8, first.itemsize & -first.itemsize) or 1
    words = as_bytes(first).view(f"u{word}") != as_bytes(second).view(f"u{word}")
    if not words.any():
        return np.zeros(first.size, bool)
    return words if word == first.itemsize else np.asarray(words.reshape(first.size, -1).any(1))


def difference(
    found: Any, expected: Any, excused: Any = None, how: str = "are wrong"
) -> Fault | None:
    """How result `found` differs from `expected`, bit for bit.

    `excused(found, expected)` gives a mask of the elements that are near enough.
    """
    if found is None or expected is None:
        if found is expected:
            return None
        return Fault("wrong result", None, _kind(found), _kind(expected))
    found, expected = plain(found), plain(expected)
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return Fault("wrong dtype or shape", None, _kind(found), _kind(expected))
    wrong = unequal(found, expected)
    if excused is not None and wrong.any():
        wrong &= ~excused(found.reshape(-1), expected.reshape(-1))
    return first_of(wrong, found, expected, how)


def first_of(wrong: np.ndarray, found: np.ndarray, expected: np.ndarray, how: str) -> Fault | None:
    """The fault of the first element that the mask `wrong` marks, if it marks any."""
    if not wrong.any():
        return None
    first = int(wrong.argmax())
    index = tuple(map(int, np.unravel_index(first, found.shape)))
    what = f"{np.count_nonzero(wrong)} of {wrong.size} elements {how}"
    return Fault(what, index, _show(found, first), _show(expected, first))


def _kind(result: Any) -> str:
    return "None" if result is None else f"{result.dtype} {result.shape}"


def _show(array: np.ndarray, position: int) -> str:
    element = plain(array).reshape(-1)[position : position + 1]
    bits = as_bytes(element)[::-1].tobytes().hex()
    if element.dtype in (*FLOATS, *COMPLEXES) or element.dtype.kind == "b":
        return f"{element.item()!r} (0x{bits})"
    return str(element.item()) if element.dtype.kind in "iu" else f"0x{bits}"
