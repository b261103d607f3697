"""The harness's workers share the cores, and a test that needs them all runs alone."""

import json
import os
import sys

import pytest

from tests.harness.jobs import ROOT, run

SAMPLE = """
import json, os, time, pytest

def record(kind):
    began = time.monotonic()
    time.sleep(0.2)
    with open("log", "a") as log:
        cores = sorted(os.sched_getaffinity(0))
        log.write(json.dumps([kind, cores, began, time.monotonic()]) + "\\n")

def test_first(): record("share")

@pytest.mark.all_cores
def test_alone(): record("all")

def test_last(): record("share")
"""


@pytest.mark.slow
@pytest.mark.all_cores
def test_workers_share_the_cores_but_wait_for_a_test_that_takes_all(tmp_path):
    (tmp_path / "conftest.py").write_text("pytest_plugins = ['tests.harness.plugin']\n")
    for name in "ab":
        (tmp_path / f"test_{name}.py").write_text(SAMPLE)
    environment = os.environ | {"PYTHONPATH": ROOT}
    job = run([sys.executable, "-m", "pytest", "-n2"], cwd=tmp_path, env=environment)
    assert job.returncode == 0, job.stdout + job.stderr
    records = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    every = sorted(os.sched_getaffinity(0))
    shares = [every[::2], every[1::2] or every]
    assert len(records) == 6
    for kind, cores, began, ended in records:
        beside = [each for each in records if each[2] < ended and began < each[3]]
        assert (cores == every and len(beside) == 1) if kind == "all" else cores in shares
