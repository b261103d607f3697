"""The suite's catalogue, known-failures files and error bounds."""

import re
from dataclasses import fields
from functools import reduce

import numpy as np
import pytest

from mpicoll.conformance import known, oracle
from mpicoll.conformance.cases import ALL_CALLS, Case
from mpicoll.conformance.catalogue import catalogue, select
from mpicoll.conformance.inputs import values
from mpicoll.conformance.layouts import LAYOUTS, laid_out
from mpicoll.conformance.tolerance import same_but_for_nan_payloads, within_bound
from mpicoll.dtypes import COMPLEXES, FLOATS, REDUCTIONS, accumulator

INF, NAN = float("inf"), float("nan")


def test_the_default_cases_cover_each_call_dtype_and_reduction():
    cases = catalogue()
    assert {case.call for case in cases} == set(ALL_CALLS)
    for call in ("allreduce", "reduce", "reduce_scatter", "allreduce_many"):
        kinds = {(case.dtype, case.op) for case in cases if case.call == call}
        assert kinds == {(str(dtype), op) for op in REDUCTIONS for dtype in REDUCTIONS[op]}
    for field in fields(Case):
        assert len({getattr(case, field.name) for case in cases}) > 1


def test_ids_are_safe_in_a_shell_and_find_their_case():
    assert set(catalogue()) < set(catalogue(True))
    assert all(re.fullmatch(r"[a-z0-9_/=-]+", case.id) for case in catalogue(True))
    for case in (catalogue()[100], catalogue(True)[-1]):
        assert select(patterns=[f" {case.id.upper()}"]) == [case]


def test_filters_narrow_each_other():
    cases = select(
        patterns=["*/531"], dtypes=["int8", "str"], ops=["max"], calls=["reduce", "send"]
    )
    assert [case.id for case in cases] == ["reduce/int8/max/531"]


def test_each_layout_is_what_its_name_says():
    x = values((4, 6), "f4", 0)
    arrays = {layout: laid_out(x, layout) for layout in LAYOUTS}
    assert all(np.array_equal(array, x, equal_nan=True) for array in arrays.values())
    strides = [arrays[layout].strides for layout in ("fortran", "strided", "reversed")]
    assert strides == [(4, 16), (48, 8), (-24, -4)]
    assert arrays["offset"].ctypes.data % 8 and not arrays["unaligned"].flags.aligned
    assert not arrays["swapped"].dtype.isnative and not arrays["read-only"].flags.writeable


@pytest.mark.parametrize("line", ["allreduce/* is broken", "skip", "skip a b"])
def test_a_bad_line_of_known_failures_is_named(tmp_path, line):
    (path := tmp_path / "known.txt").write_text(f"# fine\n{line}\n")
    with pytest.raises(ValueError, match="line 2"):
        known.read(path)


def test_skipping_goes_before_failing(tmp_path):
    (path := tmp_path / "known.txt").write_text("reduce/*\nSKIP */int8/* # hangs\n")
    entries = known.read(path)
    assert known.entry_for("reduce/int8/sum/1", entries) == ("*/int8/*", True, "hangs")
    assert known.entry_for("reduce/int16/sum/1", entries) == ("reduce/*", False, "known.txt:1")
    assert known.entry_for("allreduce/int16/sum/1", entries) is None


@pytest.mark.parametrize("op", ["sum", "prod", "avg"])
@pytest.mark.parametrize("dtype", [*FLOATS, *COMPLEXES], ids=str)
def test_the_bound_admits_every_order(dtype, op):
    random = np.random.default_rng(0)
    for ranks in (1, 2, 3, 5, 8, 64):
        x = np.stack([values((1500,), dtype, rank) for rank in range(ranks)])
        results = [oracle.reduced(list(x), op)]
        with np.errstate(all="ignore"):
            for scale_first in (False, True):
                wide = random.permutation(x).astype(accumulator(dtype))
                share = wide.real.dtype.type(1 / ranks if op == "avg" else 1)
                wide.view(share.dtype)[:] *= share if scale_first else 1
                total = reduce(np.multiply if op == "prod" else np.add, wide)
                total.view(share.dtype)[:] *= 1 if scale_first else share
                results.append(total.astype(dtype))
        for found in results:
            refused = np.flatnonzero(~within_bound(found, x, op))
            assert not len(refused), (x[:, refused[0]], found[refused[0]])


@pytest.mark.parametrize(
    ("op", "dtype", "column", "found"),
    [
        ("sum", "f4", [1, 2, 3], 6.000002),
        ("sum", "f8", [1, 2, 3], 6 + 1e-14),
        ("sum", "f2", [2048, 1, 1], 2048),
        ("sum", "f4", [1, 2, 3], NAN),
        ("sum", "f4", [1, 2, 3], INF),
        ("sum", "f4", [1, NAN, 3], 4),
        ("sum", "f4", [INF, -INF], INF),
        ("sum", "f4", [INF, 1], -INF),
        ("sum", "f4", [INF, 1], 3e38),
        ("sum", "f4", [1e-45, 1e-45], 0),
        ("sum", "c8", [1 + 1j, 1 + 1j], 2 - 2j),
        ("avg", "f4", [1, 2, 3], 6),
        ("prod", "f4", [2, 3, 4], 24.00001),
        ("prod", "f4", [2, -3], 6),
        ("prod", "f4", [2, 0], 1e-45),
        ("prod", "f4", [2, 0], NAN),
        ("prod", "f4", [INF, 0], 0),
        ("prod", "f4", [INF, 2], 2),
        ("prod", "f4", [INF, -2], INF),
        ("prod", "f4", [3e38, 2], 1),
        ("prod", "c8", [1 + 2j, 3 + 4j], 3 + 8j),
        ("prod", "c8", [1 + 2j, 3 + 4j], NAN),
        ("prod", "c8", [NAN, 3 + 4j], 0),
    ],
)
def test_the_bound_refuses_what_no_order_gives(op, dtype, column, found):
    assert not within_bound(np.array([found], dtype), np.array(column, dtype)[:, None], op)


def test_only_the_payload_of_a_nan_is_free():
    found = np.array([-NAN, NAN, 0.0, complex(NAN, 1), complex(-NAN, 2)], "c8")
    expected = np.array([NAN, 1.0, -0.0, complex(NAN, 2), complex(NAN, 2)], "c8")
    assert same_but_for_nan_payloads(found, expected).tolist() == [True, False, False, False, True]
