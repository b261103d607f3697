"""Run mpi4py's own test suite under `mpicoll run`, from the source of the installed version.

    python -m tests.mpi4py_suite [--ranks 1,2,3,4] [--collectives] [ARGUMENTS of its main.py ...]

It fails if a test fails that passes without mpicoll, or if the collectives did not run on mpicoll.
"""

import argparse
import json
import re
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.harness.jobs import ROOT, run_ranks

ON_ARRAYS = """Barrier Bcast Gather Gatherv Scatter Scatterv Allgather Allgatherv Alltoall Alltoallv
    Alltoallw Reduce Allreduce Reduce_scatter_block Reduce_scatter Scan Exscan"""
ON_OBJECTS = "barrier bcast gather scatter allgather alltoall reduce allreduce scan exscan"
COLLECTIVES = {*ON_OBJECTS.split(), *ON_ARRAYS.split()}
COLLECTIVES |= {f"I{name.lower()}" for name in ON_ARRAYS.split()}


def fetch():
    """The suite's main.py, which is kept in build/."""
    folder, release = ROOT / "build", version("mpi4py")
    main = folder / f"mpi4py-{release}" / "test" / "main.py"
    if not main.exists():
        options = ["--quiet", "--no-deps", "--no-binary=mpi4py", f"--dest={folder}"]
        subprocess.run(
            [sys.executable, "-m", "pip", "download", *options, f"mpi4py=={release}"], check=True
        )
        with tarfile.open(folder / f"mpi4py-{release}.tar.gz") as source:
            source.extractall(folder, filter="data")
    return main


def run_suite(ranks, launcher, arguments):
    """The number of tests, the names of those that failed on any rank, and the output."""
    job = run_ranks(ranks, *launcher, fetch(), "--no-builddir", "-q", *arguments, timeout=900)
    counts = re.findall(r"Ran (\d+) tests? in", job.stderr)
    failed = set(re.findall(r"(?:FAIL|ERROR): \w+ \(([\w.]+)\)", job.stderr))
    if len(counts) != ranks or bool(job.returncode) != bool(failed):
        sys.exit(f"{job.stderr}\nthe suite did not reach its end: exit status {job.returncode}")
    return int(counts[0]), failed, job.stderr


def check(ranks, arguments, is_complete, is_profiled):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "profile.json")
        launcher = ["-m", "mpicoll", "run", *["--profile-json", path] * is_profiled]
        count, failed, output = run_suite(ranks, launcher, arguments)
        rows = json.loads(path.read_text())["calls"] if is_profiled else []
        taken = {row["call"]: row["count"] for row in rows}
    anyway = run_suite(ranks, [], sorted(failed))[1] if failed else set()
    print(
        f"{ranks} ranks: {count} tests, {len(failed)} failed, {len(anyway)} of them without "
        "mpicoll too" + f"; {sum(taken.values())} collectives ran on mpicoll" * is_profiled,
        flush=True,
    )
    if failed - anyway:
        sys.exit(f"{output}\nonly under mpicoll: {', '.join(sorted(failed - anyway))}")
    # MPI keeps the calls of a communicator of one rank.
    if ranks > 1 and is_complete and is_profiled and (missing := COLLECTIVES - taken.keys()):
        sys.exit(f"never ran on mpicoll: {', '.join(sorted(missing))}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--ranks", default="1,2,3,4")
    parser.add_argument("--collectives", action="store_true", help="only the tests of those")
    parser.add_argument("--no-profile", action="store_true", help="let small calls begin early")
    options, arguments = parser.parse_known_args()
    modules = ["-i", "cco_(nb_)?(buf|vec|obj).py|test_comm", "-x", "Dup."] * options.collectives
    for ranks in options.ranks.split(","):
        check(int(ranks), modules + arguments, not arguments, not options.no_profile)


if __name__ == "__main__":
    main()
