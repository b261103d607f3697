"""A rank stalls in an asynchronous call that all ranks have begun to run at once."""

SCRIPT = """
import time
import numpy as np
import mpicoll
from mpicoll.communicator import base
from mpicoll.transport.state import HAS_WAITED

comm = mpicoll.init(backend="shm")
for _ in range(3):
    comm.allgatherv(np.ones(2))
host = comm._engine.channel._segment.host
host.spins, host.courtesy, comm._ring.state[HAS_WAITED] = 1, 30 * 10**9, 1
comm.timeout, base._for_later = 0.5, lambda *_: time.sleep(60)
# Rank 1 has a bad `out`, and so leaves compiled code after the first meeting.
work = comm.allgatherv(np.ones(2), out=np.zeros(4 - comm.rank), async_op=True)
print("done:", work.done(), flush=True)
work.wait()
"""


def test_the_error_comes_from_wait(run_ranks):
    job = run_ranks(2, "-c", SCRIPT)
    assert job.stdout == "done: True\n", job.stderr
    assert "CollectiveTimeoutError" in job.stderr and job.returncode != 0
