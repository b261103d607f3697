"""Arrays of more than 2**31 elements, whose counts overflow a C int."""

import psutil
import pytest

from tests.conftest import HOST_BACKENDS

SCRIPT = """
import sys
import numpy as np
import mpicoll

comm = mpicoll.init(backend=sys.argv[1])
x = np.zeros(2**31 + 8, np.uint8)
places = [0, 2**30 + 5, 2**31 - 1, 2**31, 2**31 + 7]


def marks(rank):
    return np.arange(1, 6) + 10 * rank


def check(call, expected):
    x[places] = marks(comm.rank)
    call()
    assert x[places].tolist() == expected.tolist(), x[places]
    assert np.count_nonzero(x) == len(places)


check(lambda: comm.allreduce(x, out=x), marks(0) + marks(1))
check(lambda: comm.broadcast(x, root=1, out=x), marks(1))
check(lambda: comm.recv(0, out=x) if comm.rank else comm.send(x, 1), marks(0))
own = np.split(x, 2)[comm.rank]
check(lambda: comm.allgather(own, out=x), np.append(marks(0)[:1], marks(1)[1:]))
print("right")
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_the_tail_is_right(run_ranks, backend):
    if psutil.virtual_memory().available < 5 << 30:
        pytest.skip("needs 5 GiB of free memory")
    job = run_ranks(2, "-c", SCRIPT, backend, timeout=300)
    assert (job.returncode, job.stdout.count("right")) == (0, 2), job.stderr
