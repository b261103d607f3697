"""Operators on device arrays, against the stand-ins for the vendors' libraries."""

import pytest

from tests import standins

SCRIPT = """
import sys, threading
import numpy as np, mpicoll
from mpicoll import arrays, ops
from tests.operator_cases import check_converted, data
from tests.standins import Controls

vendor = sys.argv[1]
comm = mpicoll.init(backend=vendor, timeout=60)
memory, controls = comm.memory(), Controls(vendor)

def restore(array):
    assert arrays.adopt(array).device == vendor
    return memory.to_host(array)

def transposed(array):
    return memory.from_host(array.T).transpose(*range(array.ndim)[::-1])

dtypes = ["float16", "float32"]
check_converted(comm, memory.from_host, restore, dtypes)
check_converted(comm, transposed, restore, dtypes[-1:])

# While the compute stream is held up, only the operators that make the host wait do so.
ones = memory.from_host(np.ones(4, "int32"))
for drain in (ops.c_sync_calc_stream, ops.barrier):
    memory.synchronize()
    controls.stall(memory)
    x = ops.c_identity(ones)
    total = ops.c_allreduce_sum(ops.c_wait_compute(x), use_calc_stream=False)
    total = ops.c_identity(ops.c_wait_comm(total))
    assert controls.backlog(memory)
    (release := threading.Timer(0.05, controls.stall, (memory, False))).start()
    drain(total)
    assert not controls.backlog(memory)
    assert restore(total).tolist() == [comm.size] * 4
    release.join()
"""


@pytest.mark.parametrize(
    ("vendor", "ranks"),
    [
        ("cuda", 2),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [("cuda", 3), ("rocm", 2), ("mlu", 2), ("xpu", 2)]
        ),
    ],
)
def test_results_stay_on_the_device_and_streams_keep_their_order(run_ranks, vendor, ranks):
    job = run_ranks(ranks, "-c", SCRIPT, vendor, env=standins.environment(vendor), timeout=120)
    assert job.returncode == 0, job.stderr
