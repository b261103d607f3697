"""Run PyTorch's own distributed_test.py, from the installed wheel, on the mpicoll backend.

    mpiexec -n 4 python -m tests.pytorch_suite [-v] [WORD ...]

WORDs choose tests by name. PyTorch's runner spawns processes, each of which would be an MPI world
of one rank, so here every rank of the job runs each test in turn.
"""

import argparse
import os
import re
import sys
import tempfile
import time
import traceback
import unittest
import warnings
from collections import Counter
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch.distributed as dist
from torch.testing._internal import common_distributed, common_utils

import mpicoll.torch

BACKEND = "mpicoll"
TIMEOUT = timedelta(seconds=60)
# Skips that only say which of PyTorch's own backends have a feature that this one has too.
LIFTED = re.compile(
    "Only MPI|GLOO Batch|get_future is|sparse all|{'gloo'}|support DistributedDataParallel"
)


def load_suite(size):
    """Import the suite, which reads its settings while it is imported."""
    os.environ.update(BACKEND=BACKEND, WORLD_SIZE=str(size))
    for feature in ("plugin", "ddp", "subgroup", "gpu", "cuda"):
        common_distributed.DistTestCases.backend_feature[feature].add(BACKEND)
    if size >= 3:  # What PyTorch asks of its own MPI backend; others wait for 8 ranks.
        common_distributed.skip_if_small_worldsize = lambda test: test
    from torch.testing._internal.distributed import distributed_test as suite

    brisk = SimpleNamespace(time=time.time, sleep=lambda _: time.sleep(0.002))

    class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        init_method = "mpicoll://"

        def _barrier(self, *args, **kwargs):
            with mock.patch.object(suite, "time", brisk):
                suite.Barrier.sync(*args, **kwargs)

    return suite, Tests


def run_one(suite, tests, name, rank):
    """Return this rank's outcome, and the reason or traceback."""
    method = getattr(tests, name)
    reason = getattr(method, "__unittest_skip_why__", None)
    if reason is not None and not LIFTED.search(reason):
        return "skipped", reason
    if reason is not None and "monitored_barrier" in name:
        return "skipped", "Tests Gloo's own monitored_barrier"
    # These build their CPU model only for backends that they know by name.
    suite.BACKEND = "mpi" if "accumulate_gradients" in name else BACKEND
    test = tests(name)
    test.rank, test.file_name = rank, os.path.join(os.environ["TEMP_DIR"], "init")
    suite.Barrier.barrier_id = 0
    common_utils.set_rng_seed()
    try:
        dist.init_process_group(BACKEND, init_method=test.init_method, timeout=TIMEOUT)
        try:
            method(test)
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
    except unittest.SkipTest as skip:
        return "skipped", str(skip)
    except SystemExit as leaving:
        reasons = {skip.exit_code: skip.message for skip in common_distributed.TEST_SKIPS.values()}
        if leaving.code in reasons:
            return "skipped", reasons[leaving.code]
        if leaving.code:
            return "failed", traceback.format_exc()
    except Exception:
        return "failed", traceback.format_exc()
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("-v", "--verbose", action="store_true", help="print every outcome")
    options = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    world = mpicoll.init()
    suite, tests = load_suite(world.size)
    names = unittest.TestLoader().getTestCaseNames(tests)
    counts, skips = Counter(), Counter()
    with tempfile.TemporaryDirectory() as own:
        shared = Path(world.broadcast_object(own))
        for name in (n for n in names if any(word in n for word in options.words or [""])):
            for part in ("barrier", "test_dir"):
                (shared / name / part).mkdir(parents=True, exist_ok=True)
            os.environ["TEMP_DIR"] = str(shared / name)
            began = time.monotonic()
            everyone = world.allgather_object(run_one(suite, tests, name, world.rank))
            outcome, text = min(everyone, key=lambda each: "fsp".index(each[0][0]))
            counts[outcome] += 1
            if outcome == "skipped":
                skips[text] += 1
            if world.rank == 0 and (options.verbose or outcome == "failed"):
                print(f"{outcome:8}{name} ({time.monotonic() - began:.1f} s) {text}", flush=True)
    if world.rank == 0:
        for reason, count in skips.most_common():
            print(f"{count:4} skipped: {reason}")
        print(", ".join(f"{counts[each]} {each}" for each in ("passed", "failed", "skipped")))
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
