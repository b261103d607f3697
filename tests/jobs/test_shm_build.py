"""Compiling, caching and loading the shared-memory kernels."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from mpicoll import UnavailableError
from mpicoll.kernels.native import library
from tests.harness.jobs import ROOT, run

START = """
import sys, mpicoll
from mpicoll import UnavailableError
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
from mpicoll import UnavailableError
from mpicoll.kernels.native.compiled import build
for triple, cpu in ("aarch64-unknown-linux-gnu", "neoverse-n1"), ("x86_64-pc-linux-gnu", "haswell"):
    target = build.machine(triple, cpu, "")
    with open(f"{sys.argv[1]}/{cpu}.s", "w") as file:
        file.write(target.emit_assembly(build.link(target)))
"""

CANNOT_LOAD = """
import ctypes, platform, struct, numpy, mpicoll
from mpicoll.kernels.native import library
library.load.__wrapped__()  # So that the cache is filled.
read = library._read

def forbid_executable_memory():
    # A seccomp filter that fails mprotect with PROT_EXEC, as hardened hosts do.
    mprotect = {{"x86_64": 10, "aarch64": 226}}[platform.machine()]
    rules = [(0x20, 0, 0, 0), (0x15, 0, 3, mprotect), (0x20, 0, 0, 32), (0x45, 0, 1, 4)]
    rules += [(0x06, 0, 0, 0x50000 | 13), (0x06, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    assert prctl(38, *map(word, (1, 0, 0, 0))) == 0
    assert prctl(22, word(2), struct.pack("HP", len(rules), ctypes.addressof(code))) == 0

world = mpicoll.init(backend="reference")
if world.rank == 1:
    {damage}
for _ in range(2):
    with world.dup(backend="auto") as comm:
        assert comm.backend == "reference" and comm.allreduce(comm.rank + 1) == 3
"""
DAMAGE = {
    "a missing symbol": "library._read = lambda p: read(p).replace(b'Py_IncRef', b'No_IncRef')",
    "no object file": "library._read = lambda path: bytes(range(256))",
    "half an object file": "library._read = lambda path: read(path)[:20_000]",
    "no executable memory": "forbid_executable_memory()",
}

LOOKED_UP_TWICE = """
import gc, numpy
from mpicoll.kernels.native import library

class Forgetful(dict):
    def __contains__(self, key):  # As for two threads that both find it missing.
        return False

loaded = library.load()
loaded._symbols = Forgetful()
first, second = (loaded.bind("array_field", None) for _ in range(2))
gc.collect()
assert first(numpy.zeros((1, 1, 1)), 2) == second(numpy.zeros((1, 1, 1)), 2) == 3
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


@pytest.mark.parametrize(
    "damage",
    ["a missing symbol", *(pytest.param(d, marks=pytest.mark.slow) for d in [*DAMAGE][1:])],
)
def test_kernels_that_do_not_load_cost_one_line_and_the_backend(run_ranks, damage):
    job = run_ranks(2, "-c", CANNOT_LOAD.format(damage=DAMAGE[damage]), timeout=180)
    assert job.returncode == 0, job.stderr
    (line,) = job.stderr.splitlines()
    assert re.search(r"'shm' cannot start: its kernels do not load: .*rank 1 on", line)


def test_the_code_stays_loaded_when_a_symbol_is_looked_up_twice():
    job = run([sys.executable, "-c", LOOKED_UP_TWICE], timeout=180)
    assert job.returncode == 0, job.stderr


def test_an_unexpected_array_layout_is_refused_before_any_pointer_is_followed():
    real, asked = library.load().bind("array_field", None), []

    def misread(array, field):
        asked.append(field)
        return real(array, field) + (field == 2)

    with pytest.raises(UnavailableError, match="does not keep an array's ndim"):
        library._check_array_layout(misread)
    assert asked == [0, 1, 2]


def test_the_fingerprint_follows_the_compiled_codes_imports(tmp_path, monkeypatch):
    package = Path(shutil.copytree(ROOT / "mpicoll", tmp_path / "mpicoll"))
    monkeypatch.setattr(library, "_COMPILED", package / "kernels/native/compiled")
    (library._COMPILED / "new.py").write_text("from ....transport import (\n    near as n,\n)\n")
    (package / "transport/near.py").write_text("from ..far import LIMIT\n")
    (package / "far.py").write_text("LIMIT = 1\n")

    def changes_with(name):
        before = library._fingerprint()
        (package / name).write_text((package / name).read_text() + "# Changed.\n")
        return library._fingerprint() != before

    assert all(map(changes_with, ["transport/near.py", "far.py", "dtypes.py"]))
    assert not changes_with("cli.py")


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
