"""Which cases the suite runs."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from itertools import product
from typing import Any

from ..dtypes import REDUCTIONS
from .cases import CALLS, COMPOSITE_DTYPES, DTYPES, LOCATIONS, MANY, Case
from .layouts import LAYOUTS
from .spellings import canonical_pattern

_OUTS = ("given", "new", "in-place", "overlapping")
_MODES = ("once", "repeated", "async")
_RINGS = ("world", "halves", "reversed", "odd-even")
_SHARED = ("shared", "shared-x", "shared-out", "shared-on-even-ranks")
_ROOTS = (0, 1, -1)
_SHAPES = ((), (0,), (3, 0), (0, 3), (1,), (7,), (3, 5), (2, 3, 4), (4099,))
_AROUND_SMALL_CHUNKS = (63, 64, 65, 333)
_TRANSPOSITIONS: list[dict[str, Any]] = [{"out": "new"}, {"chunks": "small"}, {"layout": "mixed"}]
_TRANSPOSITIONS += [{"mode": "async"}, {"shape": (41, 43, 47)}]
_EVERY_EDGE = 531
"""A length at which each pair of edge values is likely to meet."""

Change = dict[str, Any]


@cache
def catalogue(full: bool = False) -> tuple[Case, ...]:
    """The default cases, or with `full` those and many more."""
    cases = [case for call in CALLS for case in _default(Case(call))]
    cases += [case for call in COMPOSITE_DTYPES for case in _composite(Case(call))]
    if full:
        cases += [case for call in CALLS for case in _wider(Case(call))]
    return tuple({case.id: case for case in cases if _makes_sense(case)}.values())


def select(
    full: bool = False,
    patterns: Sequence[str] = (),
    calls: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    ops: Sequence[str] = (),
) -> list[Case]:
    """The cases that pass every filter given. A whole id finds its case without `full` too."""
    patterns = list(map(canonical_pattern, patterns))
    chosen = {c.id: c for c in catalogue(full) if not patterns or matches(c.id, patterns)}
    if missing := {pattern for pattern in patterns if "*" not in pattern} - chosen.keys():
        chosen |= {case.id: case for case in catalogue(True) if case.id in missing}
    return [
        case
        for case in chosen.values()
        if (not calls or case.call in calls)
        and (not dtypes or (case.dtype in dtypes and case.call != "barrier"))
        and (not ops or (case.op in ops and case.collective.reduces))
    ]


def unmatched(cases: Sequence[Case], *filters: Sequence[str]) -> tuple[str, ...]:
    """Those values of `select`'s filters that none of `cases` has, each with its option."""
    typed = [case for case in cases if case.call != "barrier"]
    tests: dict[str, Callable[[str], bool]] = {
        "--case": lambda value: any(matches(c.id, [canonical_pattern(value)]) for c in cases),
        "--call": lambda value: any(case.call == value for case in cases),
        "--dtype": lambda value: any(case.dtype == value for case in typed),
        "--op": lambda value: any(c.op == value and c.collective.reduces for c in typed),
    }
    given = zip(tests.items(), filters, strict=False)
    return tuple(f"{name} {v}" for (name, test), values in given for v in values if not test(v))


def matches(case_id: str, patterns: Iterable[str]) -> bool:
    """Whether any of the shell-style `patterns` matches the whole id."""
    return any(fnmatchcase(case_id, pattern) for pattern in patterns)


def _default(base: Case) -> Iterator[Case]:
    kinds = _kinds(base)
    for kind in kinds:
        yield replace(base, shape=(_EVERY_EDGE,), **kind)
    for change in _changes(base):
        yield (case := replace(base, **change))
        yield replace(case, **_pick(kinds, case))
    for out in ("given", "in-place"):
        yield (case := _of_bytes(replace(base, out=out), 1 << 20))
        yield _of_bytes(replace(case, **_pick(kinds, case)), 200 << 10)
    yield _of_bytes(replace(base, mode="repeated"), 200 << 10)
    yield _of_bytes(replace(base, mode="repeated", memory="shared", out="in-place"), 200 << 10)
    yield _of_bytes(replace(base, mode="async"), 200 << 10)


def _composite(base: Case) -> Iterator[Case]:
    """Few, since only the built-in host backends take part in them."""
    for dtype, length in product(COMPOSITE_DTYPES[base.call], (3, _EVERY_EDGE)):
        yield replace(base, dtype=str(dtype), shape=(length,))
    yield from (replace(base, shape=shape) for shape in _SHAPES)
    yield from (replace(base, shape=(5, 6), layout=layout) for layout in LAYOUTS)
    yield from (replace(base, mode=mode, out=out) for mode, out in product(_MODES, _OUTS[:2]))
    yield from (replace(base, ring=ring) for ring in _RINGS)
    yield replace(base, chunks="small", out="in-place" if base.call in LOCATIONS else "new")


def _wider(base: Case) -> Iterator[Case]:
    kinds = _kinds(base)
    for dtype in dict.fromkeys(kind["dtype"] for kind in kinds):
        alike = [kind for kind in kinds if kind["dtype"] == dtype]
        for change in _changes(base):
            case = replace(base, dtype=dtype, **change)
            yield replace(case, **_pick(alike, case))
    for kind in kinds:
        yield _of_bytes(replace(base, **kind), 300 << 10)
        yield replace(base, shape=(_EVERY_EDGE,), chunks="small", out="in-place", **kind)
    for layout, out, mode, ring in product((*LAYOUTS, "mixed"), _OUTS, _MODES, _RINGS):
        case = replace(base, shape=(9, 11), layout=layout, out=out, mode=mode, ring=ring)
        roots = _ROOTS if base.collective.rooted else [0]
        # The uneven calls get their other axes from `_changes`. Here they would rename cases.
        axes = (0, 1) if base.collective.takes_axis and not base.collective.uneven else [0]
        rest = [
            {**kind, "root": root, "axis": axis, "chunks": chunks}
            for kind, root, axis, chunks in product(
                [_pick(kinds, case)], roots, axes, ("usual", "small")
            )
        ]
        yield replace(case, **_pick(rest, case, salt=1))
    for nbytes, out in product((5 << 20, 17 << 20), ("given", "in-place")):
        yield _of_bytes(replace(base, out=out), nbytes)


def _changes(base: Case) -> Iterator[Change]:
    """Departures from the plainest way to make the call, mostly one at a time."""
    yield from ({"shape": shape} for shape in _SHAPES)
    yield from ({"shape": (n,), "chunks": "small"} for n in _AROUND_SMALL_CHUNKS)
    yield {"shape": (333,), "chunks": "small", "out": "in-place"}
    yield from ({"shape": (5, 6), "layout": layout} for layout in (*LAYOUTS[1:], "mixed"))
    yield {"shape": (5, 6), "layout": "strided", "out": "in-place"}
    yield from ({"out": out} for out in _OUTS)
    yield from ({"mode": mode, "out": out} for mode, out in product(_MODES[1:], _OUTS[:3]))
    yield from ({"ring": ring} for ring in _RINGS)
    yield from ({"shape": (4099,), "memory": memory} for memory in _SHARED)
    if base.collective.rooted:
        yield from ({"root": root, "out": out} for root, out in product(_ROOTS[1:], _OUTS[:3]))
        yield from ({"root": 1, "ring": ring} for ring in _RINGS)
    if base.collective.takes_axis:
        yield from ({"shape": (3, 5, 7), "axis": axis} for axis in (1, -1))
        yield {"shape": (3, 5, 7), "axis": 1, "chunks": "small", "out": "in-place"}
    if base.collective.splits and base.collective.joins:
        for axis, other in (1, None), (1, 0), (0, 1), (-1, 1):
            yield {"shape": (3, 5, 7), "axis": axis, "concat_axis": other}
        across = {"shape": (9, 11, 13), "axis": 1, "concat_axis": 0}
        yield from (across | change for change in _TRANSPOSITIONS)


def _kinds(base: Case) -> list[Change]:
    """Each dtype that the call takes, with each reduction."""
    if not base.collective.reduces:
        return [{"dtype": name} for name in DTYPES]
    return [{"dtype": str(dtype), "op": op} for op in REDUCTIONS for dtype in REDUCTIONS[op]]


def _pick(choices: Sequence[Change], case: Case, salt: int = 0) -> Change:
    # By a hash, so that adding a case renames no other, which would spoil known-failures files.
    return choices[zlib.crc32(f"{salt} {case.id}".encode()) % len(choices)]


def _of_bytes(case: Case, nbytes: int) -> Case:
    """`case` with blocks of an odd length, just over `nbytes`."""
    return replace(case, shape=(nbytes // DTYPES[case.dtype].itemsize + 3 | 1,))


def _makes_sense(case: Case) -> bool:
    if case.call == "barrier":
        return case == Case(case.call, mode=case.mode, ring=case.ring)
    if case.call == MANY and case.out == "overlapping":
        return False
    return bool(case.shape) or not (case.collective.splits or case.collective.uneven)
