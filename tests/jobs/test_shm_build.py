"""Compiling, caching and loading the shared-memory kernels."""

import re
import sys

import pytest

from mpicoll.kernels.native import library
from tests.harness.jobs import run

START = """
import sys, mpicoll
from mpicoll.kernels.native import library
build = library._build
library._build = lambda: print("building", flush=True) or build()
comm = mpicoll.init(backend="shm")
assert comm.allreduce(comm.rank + 1) == comm.size * (comm.size + 1) // 2
assert "numba" not in sys.modules
"""

ASSEMBLY = """
import os, sys
os.environ["NUMBA_OPT"] = "0"
from mpicoll.kernels.native.compiled import build
for triple, cpu in ("aarch64-unknown-linux-gnu", "neoverse-n1"), ("x86_64-pc-linux-gnu", "haswell"):
    target = build.machine(triple, cpu, "")
    with open(f"{sys.argv[1]}/{cpu}.s", "w") as file:
        file.write(target.emit_assembly(build.link(target)))
"""

MANY_RANKS = """
import mpicoll
from tests.ranks.checks import check
world = mpicoll.init(backend="shm")
for size in (6, 7, world.size):
    if comm := world.subgroup(range(size)):
        for dtype, op in ("float32", "sum"), ("bfloat16", "avg"), ("complex64", "prod"):
            for length in (3, 1000, 40_001):
                check(comm, "allreduce", dtype=dtype, op=op, shape=(length,), mode="once")
        check(comm, "allreduce", shape=(40_001,), memory="shared", out="in-place")
        check(comm, "alltoallv", shape=(9001,))
"""


@pytest.mark.slow
def test_ranks_that_start_together_build_once_and_mend_a_damaged_cache(run_ranks, tmp_path):
    # The program's own Numba settings must not reach the build.
    env = {"MPICOLL_CACHE_DIR": tmp_path, "NUMBA_DISABLE_JIT": "1"}

    def builds():
        job = run_ranks(3, "-c", START, env=env, timeout=180)
        assert job.returncode == 0, job.stderr
        return job.stdout.count("building")

    assert [builds(), builds()] == [1, 0]
    (cached,) = tmp_path.iterdir()
    cached.write_bytes(cached.read_bytes()[:-1000])
    assert builds() == 1


def test_a_cache_that_others_can_write_to_is_not_used(tmp_path, monkeypatch):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o777)
    monkeypatch.setenv("MPICOLL_CACHE_DIR", str(shared))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    folder = library._cache_folder()
    assert folder.parent == tmp_path and folder != shared
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
def test_both_processors_get_atomics_and_vectors_but_no_fused_arithmetic(tmp_path):
    job = run([sys.executable, "-c", ASSEMBLY, tmp_path], timeout=180)
    assert job.returncode == 0, job.stderr
    arm, x86 = ((tmp_path / f"{cpu}.s").read_text() for cpu in ("neoverse-n1", "haswell"))
    for instruction in (r"ldap?r\s", r"stlr\s", r"fadd\s+v\d+\.4s", r"msr\s+FPCR"):
        assert re.search(instruction, arm), instruction
    for instruction in (r"pause", r"vaddps.*ymm", r"vcvtph2ps.*ymm", r"vmovnt", r"sfence"):
        assert re.search(instruction, x86), instruction
    assert not re.search(r"\b(fmla|fmls|fmadd|fcmla|vfn?m(add|sub)\w+)\s", arm + x86)


def test_the_pairwise_order_on_more_ranks(run_ranks):
    job = run_ranks(11, "-c", MANY_RANKS, timeout=180)
    assert job.returncode == 0, job.stderr
