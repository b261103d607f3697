"""`mpicoll check`, `info` and `bench`, as users start them."""

import json
import os
import re
import sys

import pytest

from mpicoll.commands.bench.workload import OPS
from mpicoll.runtime import launch
from tests import standins
from tests.harness.jobs import ROOT, run
from tests.samples import SAMPLES, keys_of

FAULTY = ROOT / "tests" / "jobs" / "faulty_cli.py"
BRIEFLY = ("--repeats=1", "--iters=2", "-w0")


def mpicoll(*words, timeout=120):
    # Without the variables that let Open MPI run as root and oversubscribed: -n must see to both.
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("OMPI_", "PRTE_"))}
    return run([sys.executable, "-m", "mpicoll", *words], env=plain, timeout=timeout)


def report_of(job, status=0):
    assert job.returncode == status, job.stdout + job.stderr
    report, _ = json.JSONDecoder().raw_decode(job.stdout)
    assert report["schema_version"] == 1
    return report


def test_check_starts_more_ranks_than_cores_and_prints_one_table():
    ranks = min(len(os.sched_getaffinity(0)) + 1, 5)
    job = mpicoll("check", "-n", ranks, "--require", "Reference, SHM", "--expect-hosts=1")
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count(f"ranks 0-{ranks - 1} on ") == 1
    for op in [*OPS, "same bits"]:
        assert len(re.findall(rf"^{op} +ok +ok\b", job.stdout, re.M)) == 1, job.stdout
    assert job.stdout.splitlines()[-1].startswith("OK: all values are right on reference, shm")


def test_info_alone_names_the_library_its_launcher_and_each_backend():
    report = report_of(mpicoll("info", "--json"))
    assert report["mpi"]["library"] == launch.library_name()
    assert report["mpi"]["mpiexec"] == launch.find_mpiexec()
    assert (report["started_by"], report["auto"]) == (None, "shm")
    backends = {each["name"]: each for each in report["backends"]}
    assert {"reference", "shm", "cuda", "mlu", "xpu"} <= set(backends)
    assert all(each["reason"] for each in backends.values())


@pytest.mark.parametrize(
    ("variables", "status", "problem"),
    [
        ({"MPI4PY_LIBMPI": "/no/such/libmpi.so"}, 3, "no MPI library could be loaded"),
        ({"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "3"}, 0, "srun started 8 processes"),
        ({"MPICOLL_BACKEND": "nccl"}, 2, "unknown backend 'nccl'"),
    ],
    ids=["no library", "wrong launcher", "bad setting"],
)
def test_info_answers_where_init_fails(variables, status, problem):
    job = run([sys.executable, "-m", "mpicoll", "info"], env=os.environ | variables)
    assert job.returncode == status, job.stderr
    assert re.search(r"^versions +mpicoll \d.*, numpy \d", job.stdout, re.M), job.stdout
    assert re.search(rf"^problem +.*{problem}", job.stdout, re.M), job.stdout
    assert bool(re.search(r"^shm +yes", job.stdout, re.M)) == (status == 0)


def test_info_under_mpiexec_shows_that_world_once(run_ranks):
    job = run_ranks(2, "-m", "mpicoll", "info")
    assert job.returncode == 0, job.stderr
    assert len(re.findall(r"^host +ranks 0-1 on ", job.stdout, re.M)) == 1
    assert re.search(r"^started by .*mpiexec", job.stdout, re.M)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("info -n 2", "Leave out -n"),
        ("bench -d quad", "'quad' is not one of"),
        pytest.param("bench -r 2", "--root must be 0 to 1", marks=pytest.mark.slow),
        pytest.param("bench -b 1M -e 1K", "is above --maxbytes", marks=pytest.mark.slow),
        pytest.param("bench -d int8 -o avg", "avg is not defined for", marks=pytest.mark.slow),
        pytest.param("bench -e 99999G", "more memory than", marks=pytest.mark.slow),
        pytest.param("bench --plot no/such.png", "cannot write", marks=pytest.mark.slow),
    ],
)
def test_wrong_usage_under_mpiexec_is_reported_once(run_ranks, words, cause):
    job = run_ranks(2, "-m", "mpicoll", *words.split())
    assert (job.returncode, job.stderr.count(cause)) == (2, 1), job.stderr


@pytest.mark.slow
def test_a_bad_variable_on_one_rank_ends_the_job_and_names_it(run_ranks):
    job = run_ranks(2, FAULTY, "setting", "bench")
    assert job.returncode == 2
    assert re.search(r"MPICOLL_TIMEOUT .*'soon' \(rank 1 on ", job.stderr), job.stderr


def test_check_names_the_rank_and_host_with_wrong_values(run_ranks):
    report = report_of(run_ranks(2, FAULTY, "wrong", "check", "--json", "--expect-hosts=2"), 1)
    host = report["hosts"][0]["name"]
    assert report["status"] == "failed"
    assert f"backend shm gave wrong values to rank 1 on {host}, in alltoall" in report["problems"]
    assert report["problems"][-1] == f"expected 2 host(s), but found 1: {host}"
    assert {each["op"] for each in report["results"] if each["wrong_ranks"]} == {"alltoall"}


@pytest.mark.slow
def test_check_exits_with_3_for_a_required_backend_that_is_missing():
    words = ["--require=mlu", "--require=shm", "--min-busbw=1e9", "--json"]
    report = report_of(mpicoll("check", *words), 3)
    assert report["problems"][0].startswith("backend mlu is required, but cannot be used: ")
    assert "below --min-busbw" in report["problems"][1]


def test_check_names_the_hosts_and_the_slow_one(run_ranks):
    options = ["--size=1M", "--min-busbw=0.011", "--expect-hosts=2", "--json"]
    job = run_ranks(4, FAULTY, "slow", "check", *options, hosts=[2, 2], timeout=120)
    report = report_of(job, 4)
    first, second = (host["name"] for host in report["hosts"])
    assert [host["ranks"] for host in report["hosts"]] == [[0, 1], [2, 3]]
    assert [s["hosts"] for s in report["speeds"] if s["kind"] == "link"] == [[first, second]]
    assert any(each.startswith(f"allreduce on {second} reached") for each in report["problems"])
    assert any(each.startswith(f"allreduce on {second} is slow") for each in report["warnings"])


@pytest.mark.slow
def test_check_can_fail_a_host_whose_links_are_all_slow(run_ranks):
    options = ["--size=256K", "--max-slowdown=10"]
    job = run_ranks(3, FAULTY, "slow-links", "check", *options, hosts=[1, 1, 1], timeout=120)
    assert job.returncode == 4, job.stdout + job.stderr
    assert re.search(r"^FAILED: every link of \S+#3 is slow", job.stdout, re.M), job.stdout


@pytest.mark.slow
def test_check_times_out_on_a_stalled_rank_and_names_its_host(run_ranks):
    job = run_ranks(3, FAULTY, "stalled", "check", "--timeout=5", hosts=[2, 1])
    assert job.returncode == 1
    assert re.search(r"no progress for 5 s .* waiting for rank 2 on \S+#2", job.stderr), job.stderr


@pytest.mark.slow
def test_check_times_out_when_a_rank_never_starts_mpi(run_ranks):
    job = run_ranks(2, FAULTY, "absent", "check", "--timeout=2")
    assert job.returncode != 0
    assert re.search(r"rank 0 on \S+ has waited 2 s for the other ranks", job.stderr), job.stderr


def test_bench_prints_the_columns_of_nccl_tests_and_draws(tmp_path):
    picture = tmp_path / "a plot.SVG"
    words = ["All_Reduce", "-b", "8", "-e", "1k", "-f", "8", "-d", "Half", "-o", "max", "-I"]
    job = mpicoll("bench", "-n2", *words, "--vs=mpi4py", "--plot", picture, *BRIEFLY)
    assert job.returncode == 0, job.stdout + job.stderr
    lines = job.stdout.splitlines()
    group = "time algbw busbw #wrong i_min i_max i_p99 i_cv% mpi4py ratio"
    titles = f"# size count type redop root {group} {group} memcpy".split()
    assert [line.split() for line in lines].count(titles) == 1
    rows = [line.split() for line in lines if not line.startswith("#")]
    assert [row[:5] for row in rows] == [
        [str(size), str(size // 2), "float16", "max", "-1"] for size in (8, 64, 512)
    ]
    assert {len(row) for row in rows} == {len(titles) - 1}
    assert "# Out of bounds values : 0 OK" in lines
    assert "<svg" in picture.read_text()


def test_bench_adds_lists_up_and_names_what_it_leaves_out():
    words = ["allreduce", "send", "-s8", "-s64", "-dbf16", "--dtype=i8", "-omean", "-obxor"]
    job = mpicoll("bench", *words, "-mno_out", "-mIn-Place", "--json", *BRIEFLY)
    rows = [
        [r[key] for key in ("type", "redop", "size", "mode")] for r in report_of(job)["results"]
    ]
    kinds = ["bfloat16", "avg"], ["int8", "bxor"]
    modes = "no-out", "in-place"
    assert rows == [[*kind, size, mode] for kind in kinds for size in (8, 64) for mode in modes]
    assert job.stderr == "mpicoll bench: left out, because roundtrip needs 2 ranks\n"


@pytest.mark.parametrize(
    "words",
    [
        "bench reduce -s8 -I --vs=mpi4py -mno-out --repeats=1 --iters=2",
        "info",
        pytest.param("check", marks=pytest.mark.slow),
        pytest.param("stress --operations=50", marks=pytest.mark.slow),
    ],
)
def test_reports_keep_every_field_of_format_1(words):
    old = json.loads((SAMPLES / f"{words.split()[0]}.json").read_text())
    # These have the names of variables and of calls for keys.
    fields = {path for path in keys_of(old) if path[:-1] not in [("environment",), ("counts",)]}
    assert fields <= keys_of(report_of(mpicoll(*words.split(), "--json")))


def test_bench_fails_on_wrong_values(run_ranks):
    words = ["alltoall", "-s1K", "--backend=reference", "--vs=mpi4py,reference,float32", "--json"]
    report = report_of(run_ranks(2, FAULTY, "wrong", "bench", *words, *BRIEFLY), 1)
    assert report["backend"] == "reference"
    assert [row["mode"] for row in report["results"]] == ["out-of-place", "in-place"]
    ours, theirs = (report["results"][0]["libraries"][name] for name in ("mpicoll", "mpi4py"))
    assert (ours["wrong"], theirs["wrong"]) == (2, 0)
    assert theirs["ratio"] == pytest.approx(theirs["time"] / ours["time"])


@pytest.mark.slow
def test_check_and_info_cover_a_device_backend(run_ranks):
    env = standins.environment("mlu")
    report = report_of(run_ranks(2, "-m", "mpicoll", "check", "--require=mlu", "--json", env=env))
    rows = {each["op"] for each in report["results"] if each["backend"] == "mlu"}
    assert rows == {*OPS, "same bits"}
    backends = report_of(run_ranks(1, "-m", "mpicoll", "info", "--json", env=env))["backends"]
    assert [bool(each["devices"]) for each in backends if each["name"] == "mlu"] == [True]


@pytest.mark.slow
def test_bench_runs_every_op_and_mode_on_a_device(run_ranks):
    words = ["all", "--backend=mlu", "-s8,70K", "-mall", "--vs=mpi4py", "--json", *BRIEFLY]
    job = run_ranks(2, "-m", "mpicoll", "bench", *words, env=standins.environment("mlu"))
    report = report_of(job)
    assert (report["backend"], {row["op"] for row in report["results"]}) == ("mlu", set(OPS))
    assert {row["libraries"]["mpicoll"]["wrong"] for row in report["results"]} == {0}


@pytest.mark.slow
def test_gloo_gets_the_expected_values():
    pytest.importorskip("torch")
    words = ["all", "-n3", "-s3K", "-mall", "--vs=gloo", "--repeats=1", "--iters=1", "-w0"]
    rows = report_of(mpicoll("bench", *words, "--json", timeout=240))["results"]
    lacking = {row["op"] for row in rows if "gloo" not in row["libraries"]}
    assert lacking == {
        *("allgatherv", "gatherv", "scatterv", "reduce_scatterv", "scan", "exscan"),
        *("minloc", "maxloc", "exact_sum", "exact_dot"),
    }
    assert {row["libraries"].get("gloo", {"wrong": 0})["wrong"] for row in rows} == {0}
