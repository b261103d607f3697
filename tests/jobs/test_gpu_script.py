"""benchmarks/gpu.py, as far as it can run without a GPU."""

import json
import os
import re
import sys

import pytest

from tests import standins
from tests.harness.jobs import ROOT, run

SCRIPT = [sys.executable, ROOT / "benchmarks" / "gpu.py"]


def run_script(folder, gpus, *words, start_up=standins.GPU_HOST):
    """Each Python process of the run begins with `start_up`."""
    (folder / "sitecustomize.py").write_text(start_up)
    env = os.environ | standins.environment("cuda")
    env |= {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}", "OMP_NUM_THREADS": 1}
    env |= {"STANDIN_DEVICES": gpus, "CUDA_VISIBLE_DEVICES": None}
    return run([*SCRIPT, "--reports", folder, *words], env=env, timeout=1200)


def test_without_a_gpu_it_says_so(tmp_path):
    job = run_script(tmp_path, 0, start_up="")
    assert (job.returncode, job.stdout) == (3, "")
    assert re.fullmatch("gpu.py cannot run: no cuda device: .*\n", job.stderr)


@pytest.mark.slow
def test_every_layout_is_checked_with_each_library_and_timed(tmp_path):
    pytest.importorskip("torch")
    job = run_script(
        tmp_path, 2, "--case=allreduce/float*/531", "--case=*/0d", "--largest", 4 << 20
    )
    # The stand-ins' speeds mean nothing.
    assert job.returncode == (4 if "MISSED" in job.stdout else 0), job.stdout + job.stderr[-5000:]
    for layout in ("alone", "shared", "staged", "apart"):
        for library in ("cupy", "torch"):
            cases = json.loads((tmp_path / f"{layout}-{library}.json").read_text())["cases"]
            assert {case["status"] for case in cases} == {"passed"}
            assert ({case["path"] for case in cases} == {"staged"}) == (layout == "staged")
    paths = re.findall(r"^bfloat16 +4194304  (\w+) +\d", job.stdout, re.M)
    assert paths == ["widened", "widened", "staged", "widened"]
    assert len(re.findall(r"^float32 +4194304  native.* target 1.05", job.stdout, re.M)) == 2
