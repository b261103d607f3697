"""Rings that span MPICH's loopback hosts, and the benchmark that makes hosts of its own."""

import re
import shutil
import sys

import pytest

from benchmarks import namespaces
from tests.harness.jobs import run

TINY_CHUNKS = {"MPICOLL_CHUNK_BYTES": "256"}
exhaustive = pytest.mark.exhaustive


@pytest.fixture
def on_hosts(run_ranks):
    def launch(hosts, module, *arguments, timeout=180, env=None):
        module = module if module == "mpicoll" else f"tests.jobs.hosts.{module}"
        return run_ranks(
            sum(hosts), "-m", module, *arguments, hosts=hosts, timeout=timeout, env=env
        )

    return launch


def assert_did(job, names, may_abort=False):
    """The job prints each name when it is through with it."""
    assert sorted(job.stdout.split()) == sorted(names), job.stderr
    assert may_abort or job.returncode == 0, job.stderr


def test_every_layout_gives_the_oracles_bits(on_hosts):
    layouts = ["ab", "aabb", "abab", "aaab", "abc", "abcd", "baaacb", "aabbcd"]
    assert_did(on_hosts([3, 2, 1, 1], "layouts", "1,75", *layouts, env=TINY_CHUNKS), layouts)


def test_a_tree_on_each_host_gives_the_oracles_bits(on_hosts):
    layouts, env = ["abaaaa"], {"MPICOLL_RADIX": "2", "MPICOLL_CHUNK_BYTES": "1024"}
    assert_did(on_hosts([5, 1], "layouts", "2,300", *layouts, env=env), layouts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lengths", "env", "layouts"),
    [
        ("0,3,150", TINY_CHUNKS, ["abcde", "abcdef", "aaabbb", "abcabcd", "aaaabbccde"]),
        ("500,70001", None, ["aabb", "abc"]),
        pytest.param("500,70001", None, ["ab", "abab", "aaab", "abcd", "aabbcc"], marks=exhaustive),
    ],
)
def test_more_layouts_and_the_usual_chunks(on_hosts, lengths, env, layouts):
    assert_did(on_hosts([4, 3, 2, 1, 1, 1], "layouts", lengths, *layouts, env=env), layouts)


def test_counted_messages_and_bytes_follow_the_formulas(on_hosts):
    layouts = ["ab", "aabb", "abc", "aabbcc", "abcd"]
    assert_did(on_hosts([2, 2, 2, 1], "traffic", *layouts), layouts)


def test_rings_work_and_recover(on_hosts):
    names = [
        "shared_memory_stays_inside_a_host",
        "new_lengths_and_counts_need_no_new_program",
        "shared_arrays_are_reduced_where_they_lie",
        "mismatches_leave_the_ring_working",
        "all_fall_back_with_one_host",
        "closing_releases_the_memory",
        "calls_overlap_on_two_rings",
    ]
    assert_did(on_hosts([2, 2], "situations", *names), names)


def test_an_mpi_that_only_the_main_thread_may_call(on_hosts):
    names, env = ["calls_overlap_on_two_rings"], {"MPI4PY_RC_THREAD_LEVEL": "funneled"}
    assert_did(on_hosts([2, 2], "situations", *names, env=env), names)


def test_errors_name_the_rank_on_the_other_host(on_hosts):
    names = ["a_rank_that_leaves_is_named", "a_late_rank_is_named"]
    names += ["an_error_from_mpi_breaks_the_ring"]
    names += ["a_late_rank_never_gets_what_a_sender_wrote_after_giving_up"]
    assert_did(on_hosts([2, 2], "situations", *names), names, may_abort=True)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        # A rank that it holds up in the call before may be named first.
        ("stopped", r"waiting for (.*\(in .* and )?rank 2 on \S+ \(busy"),
        ("interrupted", "KeyboardInterrupt"),
        ("killed", ""),
    ],
    ids=["stopped", "interrupted", "killed"],
)
def test_a_rank_lost_in_mid_call_ends_the_job(on_hosts, name, said):
    job = on_hosts([2, 2], "situations", name, timeout=60)
    assert job.returncode != 0
    assert re.search(said, job.stderr) and "AssertionError" not in job.stderr


def test_a_death_that_the_launcher_misses_reaches_the_other_host(run_ranks):
    # The launcher watches the wrapper, which outlives a killed rank.
    wrapper = (
        "import subprocess, sys, time\n"
        "if (status := subprocess.call([sys.executable, *sys.argv[1:]], close_fds=False)) < 0:\n"
        "    time.sleep(100)\n"
        "sys.exit(status)"
    )
    situation = ["-m", "tests.jobs.hosts.situations", "killed_out_of_sight"]
    job = run_ranks(4, "-c", wrapper, *situation, hosts=[2, 2])
    assert job.returncode != 0
    assert {"0", "1", "3"} <= set(job.stdout.splitlines()), job.stderr


def test_check_names_the_hosts(on_hosts):
    job = on_hosts([2, 1], "mpicoll", "check", "--expect-hosts=2", "--require=twolevel")
    assert job.returncode == 0, job.stdout + job.stderr
    assert "#2" in job.stdout


@pytest.mark.slow
def test_conformance(on_hosts):
    words = "conformance", "--backend=twolevel", "--require-native"
    job = on_hosts([2, 1], "mpicoll", *words, timeout=600)
    assert job.returncode == 0, job.stdout + job.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hosts", "operations"), [([2, 3], 1000), pytest.param([8, 8, 8, 8], 100, marks=exhaustive)]
)
def test_stress(on_hosts, hosts, operations):
    job = on_hosts(hosts, "mpicoll", "stress", f"--operations={operations}", "-e1M", timeout=600)
    assert job.returncode == 0, job.stdout + job.stderr


@exhaustive
def test_32_ranks_give_the_oracles_bits(on_hosts):
    layouts = ["".join(sorted("abcd" * 8)), "abcd" * 8]
    env = {"MPICOLL_CHUNK_BYTES": "4096"}
    job = on_hosts([8, 8, 8, 8], "layouts", "3,300", *layouts, env=env, timeout=600)
    assert_did(job, layouts)


@pytest.fixture
def may_make_namespaces():
    if not shutil.which("ip") or run(["unshare", "--net", "--mount", "true"]).returncode:
        pytest.skip("making network namespaces takes root and iproute2")


def run_on(cluster, per_host, *arguments):
    command, env = cluster.job(per_host, arguments)
    return run(command, env=env, timeout=120)


@pytest.mark.slow
def test_interface_counters_stay_near_the_bound(may_make_namespaces):
    job = run([sys.executable, "benchmarks/across_hosts.py", "bytes", "--per-host=2"], timeout=120)
    assert job.returncode == 0, job.stdout + job.stderr
    assert "| mpicoll |" in job.stdout


THROTTLED = """
from pathlib import PosixPath
from benchmarks.namespaces import Cluster
from mpicoll.cli import main
from mpicoll.commands.check import speeds

def throttle_and_measure(comm, nbytes, measure=speeds.measure_all):
    if comm.rank == 1:
        {cluster!r}.limit({slow!r}, "30mbit")
    comm.barrier()
    return measure(comm, nbytes)

speeds.measure_all = throttle_and_measure
main()
"""


@pytest.mark.slow
def test_check_names_the_host_whose_interface_is_throttled(may_make_namespaces):
    # Hosts that share a core reach only 600 Mbit/s. At a rate far below that, checking the values
    # would take minutes, so the limit begins after them.
    with namespaces.cluster(3) as cluster:
        script = THROTTLED.format(cluster=cluster, slow=(slow := cluster.names[1]))
        job = run_on(cluster, 1, "-c", script, "check", "--size=1M", "--max-slowdown=3")
    assert job.returncode == 4, job.stdout + job.stderr
    assert f"FAILED: every link of {slow} is slow" in job.stdout


@pytest.mark.slow
def test_a_host_that_loses_its_link_is_named(may_make_namespaces, tmp_path, monkeypatch):
    monkeypatch.setenv("MEETING_FOLDER", str(tmp_path))
    with namespaces.cluster(2) as cluster:
        job = run_on(cluster, 2, "-m", "tests.jobs.hosts.situations", "unplugged")
    assert job.returncode != 0
    assert f"waiting for ranks 2-3 on {cluster.names[1]}" in job.stderr
    named = re.findall(
        f"rank [01] caught .*waiting for ranks 2-3 on {cluster.names[1]}", job.stdout
    )
    assert len(named) == 2, job.stdout + job.stderr
