"""Whole jobs on the device backends: conformance, NVIDIA's real libraries, and what is missing."""

import json
import os
import re
import signal
import sys

import pytest

from mpicoll.conformance.cases import COMPOSITE_DTYPES
from mpicoll.conformance.catalogue import select
from mpicoll.kernels.device import binding
from tests import standins
from tests.harness.jobs import run

COMMAND = ("-m", "mpicoll", "conformance", "--no-progress")
SOME_CASES = ("--case=allreduce/*/531", "--case=*/float32/*67")
VENDOR_ORDER = {"MPICOLL_DEVICE_ORDER": "vendor"}
some_or_all = pytest.mark.parametrize(
    "chosen",
    [
        pytest.param(SOME_CASES, marks=pytest.mark.slow, id="some"),
        pytest.param((), marks=pytest.mark.exhaustive, id="all"),
    ],
)


def conform(run_ranks, ranks, *words, env):
    """The cases of a run that passed."""
    job = run_ranks(ranks, *words, "--json", env=env, timeout=900)
    assert job.returncode == 0, job.stdout[-5000:] + job.stderr[-5000:]
    report = json.loads(job.stdout)
    assert report["ok"]
    assert report["exact_order"] == ("MPICOLL_DEVICE_ORDER" not in env)
    assert {case["status"] for case in report["cases"]} == {"passed"}
    return report["cases"]


def assert_whole_suite(cases):
    on_devices = (c for c in select(False) if c.memory == "private" and c.layout != "read-only")
    assert [case["id"] for case in cases] == [
        case.id for case in on_devices if case.call not in COMPOSITE_DTYPES
    ]


def paths(cases):
    """Those of the reductions, but for the scans, which are always staged."""
    return {case["path"] for case in cases if case["op"] and "scan" not in case["call"]}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("vendor", standins.VENDORS)
def test_the_whole_suite_passes_bit_for_bit_through_the_real_binding(run_ranks, vendor, ranks):
    env = standins.environment(vendor)
    cases = conform(run_ranks, ranks, *COMMAND, "--backend", vendor, env=env)
    assert_whole_suite(cases)
    assert paths(cases) == {"native", "staged"}


@some_or_all
@pytest.mark.parametrize("vendor", standins.VENDORS)
def test_the_suite_passes_in_the_vendors_order(run_ranks, vendor, chosen):
    env, words = standins.environment(vendor) | VENDOR_ORDER, (*COMMAND, "--backend", vendor)
    cases = conform(run_ranks, 3 if vendor == "mlu" else 2, *words, *chosen, env=env)
    if not chosen:
        assert_whole_suite(cases)
    assert paths(cases) == {"native", "widened", "staged"}


@some_or_all
@pytest.mark.parametrize(("library", "vendor"), [("cupy", "cuda"), ("torch", "rocm")])
def test_the_suite_passes_with_a_frameworks_arrays(run_ranks, library, vendor, chosen):
    pytest.importorskip("torch")
    program = f"{standins.gpu_host(vendor)}from mpicoll import cli; cli.main()"
    words = (*COMMAND[2:], "--backend", vendor, "--arrays", library)
    env = standins.environment(vendor) | {"OMP_NUM_THREADS": 1}
    cases = conform(run_ranks, 2, "-c", program, *words, *chosen, env=env)
    if not chosen:
        assert_whole_suite(cases)
    assert paths(cases) == ({"native", "widened"} if library == "cupy" else {"native"})


@pytest.mark.slow
@pytest.mark.parametrize(("library", "vendor"), [("cupy", "rocm"), ("torch", "cuda")])
def test_a_frameworks_kernels_widen_for_the_vendors_order(run_ranks, library, vendor):
    pytest.importorskip("torch")
    program = f"{standins.gpu_host(vendor)}from mpicoll import cli; cli.main()"
    words = (*COMMAND[2:], "--backend", vendor, "--arrays", library, *SOME_CASES)
    env = standins.environment(vendor) | VENDOR_ORDER | {"OMP_NUM_THREADS": 1}
    cases = conform(run_ranks, 2, "-c", program, *words, env=env)
    assert paths(cases) == {"native", "widened", "staged"}


@pytest.mark.parametrize("vendor", standins.VENDORS)
def test_every_dtype_and_reduction_passes(run_ranks, vendor):
    env = standins.environment(vendor)
    cases = conform(
        run_ranks, 2 + (vendor == "cuda"), *COMMAND, "--backend", vendor, *SOME_CASES, env=env
    )
    assert paths(cases) == {"native", "staged"}


def test_require_native_fails_what_is_widened_or_staged(run_ranks):
    words = ("--backend=mlu", "--require-native", "--case=allreduce/float*/sum/531", "--json")
    job = run_ranks(2, *COMMAND, *words, env=standins.environment("mlu") | VENDOR_ORDER)
    assert job.returncode == 1
    report, _ = json.JSONDecoder().raw_decode(job.stdout)
    assert {case["dtype"]: (case["path"], case["status"]) for case in report["cases"]} == {
        "float16": ("widened", "failed"),
        "float32": ("native", "passed"),
        "float64": ("staged", "failed"),
    }


def test_nvidias_own_libraries_load_and_have_every_symbol_that_is_bound():
    folders = [standins.nvidia_folder(name) / "lib" for name in ("cu13", "nccl")]
    program = """
from mpicoll.kernels.device.binding import path_of
from mpicoll.kernels.device.cuda import Nccl
nccl = object.__new__(Nccl)  # Its __init__ stops where there is no GPU.
nccl.runtime, nccl.library = nccl.load_runtime(), nccl.load_library()
nccl.bind(nccl.runtime, nccl.runtime_calls, 0, nccl.runtime_error)
nccl.bind(nccl.library, nccl.library_calls, 0, nccl.library_error)
print([name for name in nccl.runtime_calls | nccl.library_calls if not hasattr(nccl, name)])
print(path_of(nccl.runtime).parent, path_of(nccl.library).parent, sep="\\n")
print(nccl.release_name(), nccl.runtime_error(1), nccl.library_error(4), sep="\\n")
"""
    job = run([sys.executable, "-c", program], env=os.environ | {binding.PATH_VARIABLE: None})
    assert job.returncode == 0, job.stderr
    missing, *loaded, release, runtime_error, library_error = job.stdout.splitlines()
    assert (missing, loaded) == ("[]", [str(folder) for folder in folders])
    header = (folders[1].parent / "include" / "nccl.h").read_text()
    version = re.findall(r"#define NCCL_(?:MAJOR|MINOR|PATCH) (\d+)", header)
    assert release == f"NCCL {'.'.join(version)}"
    assert runtime_error == "invalid argument"
    assert library_error.startswith("invalid argument")


def refusal(vendor, **env):
    """What the command line says where `vendor` cannot start."""
    job = run([sys.executable, *COMMAND, "--backend", vendor], env=os.environ | env)
    assert job.returncode == 3, job.stdout + job.stderr
    (line,) = job.stderr.splitlines()
    assert f"backend {vendor!r} cannot start" in line
    return line


@pytest.mark.parametrize("vendor", standins.VENDORS)
def test_a_missing_device_is_named(vendor):
    assert f"no {vendor} device" in refusal(
        vendor, **standins.environment(vendor), STANDIN_DEVICES=0
    )


def test_a_missing_or_broken_library_is_named(tmp_path):
    env = {binding.PATH_VARIABLE: tmp_path, "NEUWARE_HOME": tmp_path / "home"}
    (tmp_path / "libcnrt.so").symlink_to(standins.folder("mlu") / "libcnrt.so")
    assert f"found no libcncl.so in {tmp_path}, {tmp_path}/home/lib64" in refusal("mlu", **env)
    (tmp_path / "libcncl.so").write_text("not a library")
    assert f"{tmp_path}/libcncl.so does not load" in refusal("mlu", **env)
    (tmp_path / "libcncl.so").unlink()
    (tmp_path / "libcncl.so").symlink_to(standins.folder("xpu") / "libbkcl.so")
    assert "it has no cnclGetCliqueId" in refusal("mlu", **env)


def test_rocm_names_what_it_lacks(tmp_path):
    env = {binding.PATH_VARIABLE: tmp_path, "ROCM_PATH": tmp_path / "rocm"}
    (tmp_path / "libamdhip64.so.6").symlink_to(standins.folder("rocm") / "libamdhip64.so.6")
    line = refusal("rocm", **env)
    assert f"found no librccl.so.1 or librccl.so in {tmp_path}, {tmp_path}/rocm/lib" in line
    assert "it is HIP 5, not 6 or newer" in refusal("rocm", **env, STANDIN_HIP_VERSION=50221153)


def test_a_shim_that_cannot_be_compiled_is_explained(tmp_path):
    line = refusal("xpu", **standins.environment("xpu"), CXX=tmp_path / "absent")
    assert re.search(r"compiled by \S*absent .* against bkcl\.h", line)


def test_the_host_faults_on_the_stand_ins_device_memory():
    program = """
import ctypes, resource
from mpicoll.kernels.device.mlu import Cncl
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
print(address := Cncl.load().allocate(64), flush=True)
ctypes.string_at(address, 1)
"""
    job = run([sys.executable, "-c", program], env=os.environ | standins.environment("mlu"))
    assert (job.stdout.strip().isdigit(), job.returncode) == (True, -signal.SIGSEGV)
