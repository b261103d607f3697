"""benchmarks/gpu.py, as far as it can run without a GPU."""

import json
import os
import re
import sys
from itertools import product

import pytest

from tests import standins
from tests.harness.jobs import ROOT, run

SCRIPT = [sys.executable, ROOT / "benchmarks" / "gpu.py"]
GPU_HOST = standins.gpu_host()


def run_script(folder, gpus, *words, start_up=GPU_HOST):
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


@pytest.mark.exhaustive
def test_every_layout_is_checked_with_each_library_and_timed(tmp_path):
    pytest.importorskip("torch")
    job = run_script(
        tmp_path, 2, "--case=allreduce/float*/531", "--case=*/0d", "--largest", 4 << 20
    )
    # The stand-ins' speeds mean nothing.
    assert job.returncode == (4 if "MISSED" in job.stdout else 0), job.stdout + job.stderr[-5000:]
    for layout in ("alone", "shared", "staged", "apart"):
        for library, order in product(("cupy", "torch"), ("exact", "vendor")):
            if order == "vendor" and layout in ("alone", "staged"):
                continue
            report = json.loads((tmp_path / f"{layout}-{library}-{order}.json").read_text())
            assert report["exact_order"] == (order == "exact")
            assert {case["status"] for case in report["cases"]} == {"passed"}
            paths = {case["path"] for case in report["cases"]}
            assert (paths == {"staged"}) == (layout == "staged")
    paths = re.findall(r"^bfloat16 +4194304  (\w+) +(\w+) +\d", job.stdout, re.M)
    assert paths == [("native", "widened")] * 2 + [("staged", "staged"), ("native", "widened")]
    assert len(re.findall(r"^float32 +4194304 .* target 1.25.* target 1.05", job.stdout, re.M)) == 2
    assert len(re.findall(r"^float16 +4194304 .* exact/vendor", job.stdout, re.M)) == 2
