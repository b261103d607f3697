"""The scripts under benchmarks/ run, and report what they were asked for."""

import json
import re
import sys

import pytest

from tests.harness.jobs import ROOT, run
from tests.samples import SAMPLES


def script(name, *words, timeout=300):
    job = run([sys.executable, ROOT / "benchmarks" / name, *words], timeout=timeout)
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout


def rows_of(table):
    return [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table.splitlines()]


@pytest.mark.slow
def test_the_comparison_reports_and_keeps_its_cells(tmp_path):
    results = ["--results", tmp_path / "cells.json"]
    words = ["allreduce,shared", "--env", sys.prefix, "--sizes=1K,256K", "--quick"]
    first = script("compare.py", *results, *words, "--against", ROOT)
    heading, _, *rows = rows_of(first.partition("\n\n")[0])
    assert heading == ["work", "mean", "worst cell", "cells below 1", "before", "change"]
    assert [row[3].partition(" of ")[2] for row in rows] == ["4", "2"]
    assert all(re.fullmatch(r"[+-]\d+%", row[5]) for row in rows)
    assert script("compare.py", *results, "--report-only", "--plot", tmp_path / "plot.png") == first
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_comparison_opens_cells_of_format_1():
    samples = json.loads((SAMPLES / "compare.json").read_text())["samples"]
    text = script("compare.py", "--results", SAMPLES / "compare.json", "--report-only")
    assert rows_of(text)[-1][2:] == [f"{each['peer'] / each['ours']:.2f}" for each in samples]


@pytest.mark.slow
def test_every_pattern_runs():
    rows = rows_of(script("patterns.py", "--env", sys.prefix))
    headings = [row[0] for row in rows if row[1:2] == ["mpicoll, µs"]]
    assert headings[:3] == ["changing", "asynchronous", "messages"]
    ratios = [float(row[3]) for row in rows if len(row) == 5 and row[3][0].isdigit()]
    assert len(ratios) > 60
    assert ["costs", ""] in rows


@pytest.mark.slow
def test_the_programs_are_timed_in_both_versions_and_under_run():
    text = script("programs.py", "stencil,sample_sort", "--env", sys.prefix, "--quick")
    sizes = ["stencil, small", "stencil, large", "sample sort, small", "sample sort, large"]
    for table, version in zip(text.split("\n\n"), ["mpicoll", "mpicoll run"], strict=True):
        heading, _, *rows = rows_of(table)
        assert heading[0] == f"ms, {version} / mpi4py"
        assert [row[0] for row in rows] == [*sizes, "geometric mean"]
        for _, talk, _, total, _, _ in rows[:-1]:
            pairs = zip(
                *(cell.replace(",", "").split(" / ") for cell in (talk, total)), strict=True
            )
            assert all(0 < float(part) <= float(whole) for part, whole in pairs)
