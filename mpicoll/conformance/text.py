"""A run as people read it: the progress bar, the support matrix and the failures."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from .cases import ALL_CALLS, DTYPES
from .results import Report, Result
from .spellings import SHORT_DTYPES

_MOST_FAILURES = 10
_MOST_FAULTS = 3
_MOST_REASONS = 8
_BAR_WIDTH = 60

_MARKS = {
    "failed": "F",
    "known-failure": "k",
    "native": "n",
    "widened": "w",
    "staged": "s",
    "unsupported": "-",
    "skipped": "?",
}
_LEGEND = (
    "passed: n native, w widened, s staged; F failed, k known failure, - unsupported, ? skipped"
)


class ProgressBar:
    """Only ever adds characters, because launchers give a rank a pipe and not the terminal."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._width = min(total, _BAR_WIDTH)
        self._done = self._drawn = 0
        self._mark = "#"

    def start(self) -> str:
        """The scale, and the start of the bar."""
        return f"|{'-' * self._width}| {self._total} cases\n|"

    def advance(self, result: Result) -> str:
        """What to add for one more result. F marks a stretch with a failure."""
        self._done += 1
        self._mark = "F" if result.status == "failed" else self._mark
        if self._done * self._width // self._total == self._drawn:
            return ""
        self._drawn += 1
        mark, self._mark = self._mark, "#"
        return mark + "|" * (self._done == self._total)


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Lay out rows of equal length in left-aligned columns."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)


def describe(report: Report, unmatched: Sequence[str] = ()) -> str:
    """The whole report, which names the filters and patterns that are `unmatched`."""
    failed = [result for result in report.results if result.status == "failed"]
    # The last failure is the one that stopped the run, if any did.
    shown = failed[:-1][: _MOST_FAILURES - 1] + failed[-1:]
    parts = [_heading(report), _matrix(report), _unsupported(report)]
    parts += [f"FAILED {result.name}\n{failure(report, result, '  ')}" for result in shown]
    if len(failed) > len(shown):
        parts.append(f"{len(failed) - len(shown)} more failed; --json and --junit list them all")
    notes = [f"{p} is listed as a known failure, but its cases passed" for p in report.outdated()]
    notes += [f"{each} matches no case" for each in unmatched]
    return "\n\n".join(filter(None, [*parts, "\n".join(notes), _summary(report)]))


def failure(report: Report, result: Result, indent: str = "") -> str:
    """What went wrong in a case, and how to repeat it."""
    lines = [str(fault) for fault in result.faults[:_MOST_FAULTS]]
    if len(result.faults) > len(lines):
        lines.append(f"and {len(result.faults) - len(lines)} more")
    lines.append(f"repeat with: {report.command(result)}")
    return textwrap.indent("\n".join(lines), indent)


def _heading(report: Report) -> str:
    ranks = f"{report.ranks} rank{'s' * (report.ranks > 1)}"
    text = f"backend {report.backend} on {ranks}, {report.mpi}, seed {report.options.seed}"
    if report.exact_order is False:
        text += "\nIt picks its own order, so float sums and products are held to an error bound."
    if report.ranks == 1:
        text += "\nOne rank combines and exchanges nothing; start more with -n."
    return text


def _matrix(report: Report) -> str:
    cells: dict[tuple[str, str], set[str]] = {}
    for result in report.results:
        if result.case is not None:
            how = result.path if result.status == "passed" else result.status
            cells.setdefault((result.case.call, result.case.dtype), set()).add(str(how))
    if not cells:
        return ""
    calls = [call for call in ALL_CALLS if any(call == each for each, _ in cells)]
    dtypes = [dtype for dtype in DTYPES if any(dtype == each for _, each in cells)]
    rows = [["", *map(SHORT_DTYPES.__getitem__, dtypes)]]
    for call in calls:
        found = [cells.get((call, dtype), set()) for dtype in dtypes]
        rows.append([call, *("".join(_MARKS[how] for how in _MARKS if how in f) for f in found)])
    return f"{format_table(rows)}\n{_LEGEND}"


def _unsupported(report: Report) -> str:
    reasons = Counter(each.reason for each in report.results if each.status == "unsupported")
    lines = [f"{count:6} unsupported: {why}" for why, count in reasons.most_common(_MOST_REASONS)]
    if len(reasons) > len(lines):
        lines.append(f"       and {len(reasons) - len(lines)} more reasons, which --json lists")
    return "\n".join(lines)


def _summary(report: Report) -> str:
    counts = {**report.counts, "not run": report.not_run}
    tally = [f"{n} {status}" for status, n in counts.items() if n or status in ("passed", "failed")]
    seconds = sum(result.seconds for result in report.results)
    text = f"{'PASSED' if report.ok else 'FAILED'}: {', '.join(tally)} in {seconds:.1f} s"
    if report.stopped:
        return f"{text}; stopped because {report.stopped}"
    if report.nothing_ran:
        return f"{text}; nothing ran" + ("" if report.planned else ", as no case fits the filters")
    return text
