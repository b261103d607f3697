"""How long a job of 2 ranks takes that only starts and makes one call.

./run python benchmarks/start_up.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

MPI4PY = "import numpy; from mpi4py import MPI; MPI.COMM_WORLD.allreduce(1)"
MPICOLL = "import mpicoll; mpicoll.init(backend='shm').allreduce(1)"


def seconds(script: str, cache: str) -> float:
    began = time.perf_counter()
    command = ["mpiexec", "-n", "2", sys.executable, "-c", script]
    subprocess.run(command, env=os.environ | {"MPICOLL_CACHE_DIR": cache}, check=True, timeout=120)
    return time.perf_counter() - began


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        print(f"mpicoll, compiling: {seconds(MPICOLL, cache):.2f} s")
        rounds = [(seconds(MPICOLL, cache), seconds(MPI4PY, cache)) for _ in range(5)]
    for name, times in zip(("mpicoll", "mpi4py"), zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(times):.2f} s")
