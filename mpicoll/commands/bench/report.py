"""Results as the table that nccl-tests prints, and as records for JSON and the plot."""

from collections.abc import Sequence
from statistics import fmean, geometric_mean
from typing import Any

import numpy as np

from ...collectives import BARRIER
from ..timing import Timing
from .measuring import MEMCPY, OURS, Measurement

Column = tuple[str, str, int]
"""Its title, unit and width."""

_CASE = [("size", "(B)", 12), ("count", "(elements)", 11), ("type", "", 10)]
_CASE += [("redop", "", 6), ("root", "", 5)]
_OURS = [("time", "(us)", 10), ("algbw", "(GB/s)", 7), ("busbw", "(GB/s)", 7), ("#wrong", "", 6)]
_SPREAD = [("i_min", "(us)", 9), ("i_max", "(us)", 9), ("i_p99", "(us)", 9), ("i_cv%", "", 6)]
_ABSENT = "N/A"


class TimesTable:
    """Rows of one size each, with a group of columns for each mode."""

    def __init__(self, modes: Sequence[str], peers: Sequence[str], spread: bool, memcpy: bool):
        self._modes, self._peers, self._spread, self._memcpy = modes, peers, spread, memcpy
        self._group = _OURS + _SPREAD * spread
        for peer in peers:
            self._group += [(peer, "(us)", 10), ("ratio", "", 6)]
        self._columns = _CASE + self._group * len(modes) + [(MEMCPY, "(us)", 9)] * memcpy

    def heading(self) -> str:
        """The modes, titles and units."""
        groups = "".join(mode.center(_width(self._group)) for mode in self._modes)
        titles, units, _ = zip(*self._columns, strict=True)
        lines = [" " * _width(_CASE) + groups, self._line(titles), self._line(units)]
        return "\n".join("#" + line[1:].rstrip() for line in lines)

    def row(self, results: Sequence[Measurement]) -> str:
        """The results of one size, one for each mode."""
        case, timings = results[0].case, results[0].timings
        root = -1 if not case.op.rooted else "all" if case.root is None else case.root
        dtype = "none" if case.op is BARRIER else case.dtype
        cells: list[object] = [case.nbytes, case.count, dtype, case.reduction or "none", root]
        for result in results:
            cells += self._cells(result)
        cells += [_ABSENT] * (len(self._group) * (len(self._modes) - len(results)))
        return self._line(cells + [_micro(timings.get(MEMCPY))] * self._memcpy)

    def footer(self, results: Sequence[Measurement]) -> str:
        """The totals."""
        wrong = count_wrong(results)
        verdict = "not checked" if wrong is None else f"{wrong} {'FAILED' if wrong else 'OK'}"
        busbw = fmean([each.busbw() for each in results if each.case.count] or [0])
        lines = [f"Out of bounds values : {verdict}", f"Avg bus bandwidth    : {busbw:.4g}"]
        for peer in self._peers:
            if ratios := [each.speedup(peer) for each in results if peer in each.timings]:
                mean = f"{geometric_mean(ratios):.2f} (geometric mean), {min(ratios):.2f} at worst"
                lines.append(f"{'Ratio to ' + peer:21}: {mean}")
            if wrong := count_wrong(results, peer):
                lines.append(f"{'Wrong in ' + peer:21}: {wrong} values")
        return "\n".join(f"# {line}" for line in lines)

    def _cells(self, result: Measurement) -> list[object]:
        timing = result.timings[OURS]
        cells: list[object] = [_micro(timing), f"{result.algbw():.2f}"]
        cells += [f"{result.busbw():.2f}", _ABSENT if timing.wrong is None else timing.wrong]
        if self._spread:
            cells += [f"{value:.2f}" for value in _spread(timing).values()]
        for peer in self._peers:
            cells.append(_micro(result.timings.get(peer)))
            cells.append(f"{result.speedup(peer):.2f}" if peer in result.timings else _ABSENT)
        return cells

    def _line(self, cells: Sequence[object]) -> str:
        pairs = zip(cells, self._columns, strict=True)
        return "".join(f" {cell!s:>{width}}" for cell, (_, _, width) in pairs)


def count_wrong(results: Sequence[Measurement], name: str = OURS) -> int | None:
    """The wrong values that library `name` gave, or None if they were not counted."""
    counts = [each.timings[name].wrong for each in results if name in each.timings]
    return None if None in counts else sum(filter(None, counts))


def record(result: Measurement) -> dict[str, Any]:
    """`result` as plain data. Times are in microseconds and bandwidths in GB/s."""
    case = result.case
    libraries = {
        name: {
            "time": timing.seconds * 1e6,
            "algbw": result.algbw(name),
            "busbw": result.busbw(name),
            "wrong": timing.wrong,
            "ratio": result.speedup(name),
            "repeats": [seconds * 1e6 for seconds in timing.samples],
            "call": timing.statement,
            **(_spread(timing) if timing.singles else {}),
        }
        for name, timing in result.timings.items()
    }
    return {
        "op": case.op.name,
        "size": case.nbytes,
        "count": case.count,
        "type": None if case.op is BARRIER else str(case.dtype),
        "redop": case.reduction,
        "root": case.root if case.op.rooted else None,
        "mode": case.mode,
        "libraries": libraries,
    }


def _spread(timing: Timing) -> dict[str, float]:
    times = np.array(timing.singles) * 1e6
    values = times.min(), times.max(), np.percentile(times, 99), 100 * times.std() / times.mean()
    return {title: float(value) for (title, _, _), value in zip(_SPREAD, values, strict=True)}


def _micro(timing: Timing | None) -> str:
    return f"{timing.seconds * 1e6:.{2 if timing.seconds < 1e-3 else 0}f}" if timing else _ABSENT


def _width(columns: Sequence[Column]) -> int:
    return sum(width + 1 for _, _, width in columns)
