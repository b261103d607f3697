"""`mpicoll conformance` and its pytest form, on sound backends and on faulty ones."""

import json
import os
import re
import shlex
import shutil
import sys
from xml.etree import ElementTree

import pytest

from tests.backends import installing
from tests.harness.jobs import run
from tests.samples import SAMPLES, keys_of

INTEGER_SUMS = ("--case", "allreduce/int*/sum/531")  # int8, int16, int32, int64
TRAP = "allreduce/int16/sum/531"


@pytest.fixture(scope="module")
def plug_ins(tmp_path_factory):
    points = installing.classes_of("wrong") | installing.classes_of("unruly")
    points |= {"direct": "mpicoll_direct:Direct", "unloadable": "no_such_module:Backend"}
    points |= {"notabackend": "json:loads"}
    return installing.environment(tmp_path_factory.mktemp("site"), points)


@pytest.fixture
def conformance(plug_ins, tmp_path):
    def command(*words, trapped="", status=0):
        environment = os.environ | plug_ins | {"TRAPPED_RANKS": trapped}
        words = [sys.executable, "-m", "mpicoll", "conformance", *words]
        job = run(words, env=environment, cwd=tmp_path, timeout=600)
        assert job.returncode == status, job.stdout[-3000:] + job.stderr[-3000:]
        return job

    return command


def cases_of(text):
    return {case["id"]: case for case in json.loads(text)["cases"]}


@pytest.mark.slow
def test_each_wrong_backend_is_caught_for_its_own_fault(run_ranks, plug_ins):
    job = run_ranks(3, "-m", "tests.backends.catch_all", env=plug_ins, timeout=300)
    verdicts = [json.loads(line) for line in job.stdout.splitlines() if line.startswith("[")]
    assert len(verdicts) == len(installing.classes_of("wrong")) - 1 >= 12, job.stderr
    for name, first_failure, patterns in verdicts:
        assert first_failure is not None, f"{name} passed"
        assert all(map(re.search, patterns, first_failure)), (name, first_failure)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "ranks"),
    [
        ("shm", 3),
        *(
            pytest.param(*each, marks=pytest.mark.exhaustive)
            for each in [("reference", 2), ("direct", 4)]
        ),
    ],
)
def test_the_default_run_passes(conformance, backend, ranks):
    report = json.loads(conformance("--backend", backend, "-n", ranks, "--json").stdout)
    assert report["ok"] and report["counts"]["passed"] > 1400
    assert backend == "direct" or report["counts"]["passed"] == len(report["cases"])


def test_auto_is_the_backend_for_host_arrays(conformance):
    job = conformance("-n", 2, "--call", "Barrier,sendrecv", "--case", "*/mode=*")
    assert job.stdout.startswith("backend shm on 2 ranks")
    assert re.search(r"PASSED: \d+ passed, 0 failed", job.stdout)
    assert re.search(r"^\|#+\|$", job.stderr, re.M)


def test_a_backend_may_declare_its_own_order(conformance):
    words = ["--call", "allreduce,reduce_scatter", "--op", "sum,prod,avg", "--case", "*/531"]
    job = conformance("--backend", "anyorder", "-n", 4, *words, "--case", "*axis*")
    assert "error bound" in job.stdout


def test_a_failure_shows_its_values_and_a_command_that_repeats_it(conformance):
    words = ["--backend", "saturation", "-n", 2, "--seed", 5, *INTEGER_SUMS]
    text = conformance(*words, "--no-progress", status=1).stdout
    assert re.search(r"^allreduce +F +n +n +n$", text, re.M)
    assert "FAILED allreduce/int8/sum/531" in text
    fault = re.search(r"rank 1: .* first at index \[\d+\]: found (127|-128), expected -?\d+", text)
    repeat = shlex.split(re.search("repeat with: mpicoll conformance (.*)", text)[1])
    again = conformance(*repeat, status=1).stdout
    assert fault[0] in again and "0 passed, 1 failed" in again


def test_paths_reasons_and_require_native(conformance, tmp_path):
    words = ["--backend", "direct", "--case", "*/531", "--call", "allreduce,send", "--json"]
    words += ["--junit", "new/folder/junit.xml", "--require-native"]
    text = conformance(*words, status=1).stdout
    cases = cases_of(text)
    outcomes = {
        "allreduce/float32/sum/531": ("passed", "native"),
        "allreduce/float16/sum/531": ("failed", "widened"),
        "allreduce/bool/sum/531": ("unsupported", None),
        "send/float32/531": ("unsupported", None),
    }
    assert {id: (cases[id]["status"], cases[id]["path"]) for id in outcomes} == outcomes
    assert cases["allreduce/bool/sum/531"]["reason"] == "it reduces only integers and real numbers"
    report, suite = json.loads(text), ElementTree.parse(tmp_path / "new/folder/junit.xml").find("*")
    assert (report["schema_version"], report["ok"]) == (1, False)
    totals = [len(cases), report["counts"]["failed"], report["counts"]["unsupported"]]
    assert [int(suite.get(name)) for name in ("tests", "failures", "skipped")] == totals


def test_known_failures(conformance, tmp_path):
    lines = ["# Release 2", "", " */INT8/sum/*  # saturates", "skip */int16/*", "*/int64/*"]
    (tmp_path / "known.txt").write_text("\r\n".join(lines), encoding="utf-8-sig")
    words = ["--backend", "saturation", "-n", 2, "--known-failures", "known.txt", *INTEGER_SUMS]
    job = conformance(*words, "--json-file", "report.json")
    cases = list(cases_of((tmp_path / "report.json").read_text()).values())
    assert [case["status"] for case in cases] == ["known-failure", "skipped", "passed", "passed"]
    assert cases[0]["reason"] == "saturates"
    assert re.findall("(.*) is listed as a known failure", job.stdout) == ["*/int64/*"]


def test_files_of_format_1_add_up_and_patterns_that_match_nothing_are_named(conformance, tmp_path):
    (tmp_path / "more.txt").write_text("All_Reduce/i32/*\nalreduce/*\n*/layout=fortran/out=new/*\n")
    words = ["--backend=saturation", "-n2", *INTEGER_SUMS, "--case=gathr/*", "--json-file=new.json"]
    words += ["--known-failures", SAMPLES / "known-failures.txt", "--known-failures=more.txt"]
    text = conformance(*words).stdout
    unmatched = ["--case gathr/*", "known failure alreduce/*"]
    assert re.findall("(.*) matches no case", text) == unmatched
    new = json.loads((tmp_path / "new.json").read_text())
    old = json.loads((SAMPLES / "conformance.json").read_text())
    assert (new["unmatched"], new["schema_version"]) == (unmatched, old["schema_version"])
    assert new["outdated_known_failures"] == [*old["outdated_known_failures"], "allreduce/int32/*"]
    assert keys_of(old) <= keys_of(new)
    for field in "id", "call", "dtype", "op", "status", "path", "reason":
        assert [case[field] for case in new["cases"]] == [case[field] for case in old["cases"]]


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        (["--backend", "supportsnothing", "--call", "gather"], 1, "nothing ran"),
        (["--backend", "direct", "--case", "typo"], 1, "no case fits the filters"),
        (["--backend", "absent", "-n", 2], 3, "libabsent.so was not found"),
        (["--backend", "unloadable"], 3, "no_such_module"),
        (["--backend", "notabackend"], 3, "not a subclass"),
        (["--backend", "fromthefuture"], 3, "version 999"),
        (["--backend", "nope"], 2, "unknown backend"),
        (["--backend", "direct", "--arrays", "torch"], 2, "for device backends"),
        (["--known-failures", "missing.txt", "-n", 2], 2, "missing.txt"),
        (["--junit", "/dev/null/report.xml"], 2, "/dev/null"),
        (["--timeout", "nan"], 2, "timeout"),
        (["--backend", "failstoclose", *INTEGER_SUMS], 1, "FAILED close"),
    ],
    ids=lambda value: "-".join(map(str, value[:2])) if isinstance(value, list) else "",
)
def test_runs_that_cannot_pass(conformance, words, status, text):
    job = conformance(*words, status=status)
    assert (job.stdout + job.stderr).count(text) >= 1
    assert "Traceback" not in job.stderr and "crashed" not in job.stdout


def test_broken_plug_ins_leave_other_backends_working(run_ranks, plug_ins):
    script = """
import mpicoll
comm = mpicoll.init()
for name in ("unloadable", "absent", "notabackend"):
    try:
        comm.dup(backend=name)
    except mpicoll.UnavailableError:
        continue
    raise AssertionError(name)
direct = comm.dup(backend="direct")
assert (comm.backend, comm.allreduce(1), direct.allreduce(2), direct.allreduce(1j)) == ("shm", 2, 4, 2j)
assert [direct.explain("allreduce", x).path for x in (2, 1j)] == ["native", "fallback"]
"""  # noqa: E501
    job = run_ranks(2, "-c", script, env=plug_ins)
    assert job.returncode == 0, job.stderr


def test_the_run_goes_on_after_an_exception(conformance, tmp_path):
    words = ["--backend", "raises", "-n", 3, *INTEGER_SUMS, "--junit", "junit.xml"]
    text = conformance(*words, trapped="1", status=1).stdout
    assert re.search(f"FAILED {TRAP}\n  rank 1: RuntimeError: status 17.*unruly.py.*\n  rep", text)
    assert "3 passed, 1 failed" in text
    assert "& more" in ElementTree.parse(tmp_path / "junit.xml").find(".//failure").text


@pytest.mark.parametrize(
    ("backend", "trapped", "why"),
    [
        ("crashes", "1", "crashed"),
        ("aborts", "0", "crashed"),
        ("hangs", "1", "hung"),
        pytest.param("hangs", "0", "hung", marks=pytest.mark.exhaustive),
        pytest.param("hangs", "01", "hung", marks=pytest.mark.exhaustive),
    ],
)
def test_a_crash_or_hang_is_reported_with_its_case(conformance, tmp_path, backend, trapped, why):
    words = ["--backend", backend, "-n", 2, *INTEGER_SUMS, "--json-file", "report.json"]
    words += ["--timeout", 4] if why == "hung" else []
    text = conformance(*words, trapped=trapped, status=1).stdout
    assert text.count(f"FAILED {TRAP}") == text.count(f"--case {TRAP}") == 1
    assert re.search(f"1 passed, 1 failed, 2 not run.*stopped because .*{why}", text)
    report = json.loads((tmp_path / "report.json").read_text())
    assert [case["status"] for case in report["cases"]] == ["passed", "failed"]


@pytest.mark.slow
def test_a_hang_at_start_up(conformance):
    text = conformance("--backend", "hangsatstart", "-n", 2, "--timeout", 4, status=1).stdout
    assert re.search("FAILED start-up\n.*waiting for rank 1", text)


PYTEST_FILE = """
from mpicoll.conformance.testing import Conformance

class TestSound(Conformance):
    backend = "direct"
    cases = ["allreduce/int*/sum/531", "allreduce/bool/sum/531"]

class TestWrong(Conformance):
    backend = "saturation"
    cases = "allreduce/int8/sum/531"

class TestKnown(TestWrong):
    known_failures = "known.txt"

class TestIdle(TestWrong):
    backend = "supportsnothing"
"""


def test_the_same_cases_from_pytest(run_ranks, plug_ins, tmp_path):
    (tmp_path / "test_mine.py").write_text(PYTEST_FILE)
    (tmp_path / "known.txt").write_text("*/int8/*")
    words = ["-m", "pytest", "-q", "-Werror", "-pno:cacheprovider", "-rf"]
    job = run_ranks(2, *words, env=plug_ins, cwd=tmp_path)
    assert job.returncode == 1
    assert job.stdout.count("2 failed, 7 passed, 2 skipped, 1 xfailed") == 2, job.stdout
    for text in ("TestWrong::test_case[allreduce/int8/sum/531]", "TestIdle::test_something_ran"):
        assert f"FAILED test_mine.py::{text}" in job.stdout
    assert "repeat with: mpicoll conformance --backend saturation -n 2" in job.stdout


def test_a_crash_under_pytest_names_its_case(plug_ins, tmp_path):
    (tmp_path / "test_mine.py").write_text(PYTEST_FILE.replace('"direct"', '"crashes"'))
    environment = os.environ | plug_ins | {"TRAPPED_RANKS": "0"}
    job = run([sys.executable, "-m", "pytest", "-q"], env=environment, cwd=tmp_path)
    assert job.returncode != 0 and f"FAILED {TRAP}" in job.stderr


@pytest.mark.slow
def test_the_example_is_short_installs_with_pip_and_passes(tmp_path):
    assert len((installing.EXAMPLE / "mpicoll_direct.py").read_text().splitlines()) < 100
    source, site = shutil.copytree(installing.EXAMPLE, tmp_path / "source"), tmp_path / "site"
    job = run([sys.executable, "-m", "pip", "install", "--target", site, source], timeout=300)
    assert job.returncode == 0, job.stderr
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), str(installing.ROOT)])}
    words = ["conformance", "--backend", "direct", "-n", 3, "--case", "*/531"]
    job = run([sys.executable, "-m", "mpicoll", *words], env=environment, timeout=300)
    assert job.returncode == 0 and "PASSED" in job.stdout, job.stdout + job.stderr
