"""No part of a composite call meets another call."""

import pytest

SCRIPT = """
import sys
from unittest import mock
import numpy as np
import mpicoll

comm = mpicoll.init(backend=sys.argv[1], timeout=20)
ones = [np.ones(4), np.ones(20_000)]
empty = np.empty
try:
    comm.allreduce_many(ones)
    with mock.patch("numpy.empty", mock.Mock(side_effect=MemoryError) if comm.rank == 0 else empty):
        print("got", comm.allreduce_many(ones))
except (MemoryError, mpicoll.PeerError) as error:
    print(f"{comm.rank}:{type(error).__name__} ", end="", flush=True)
try:
    print("got", comm.allreduce(np.full(4, 1000.0)))
except mpicoll.MpicollError:
    pass
"""


@pytest.mark.parametrize("backend", ["shm", "reference"])
def test_a_rank_runs_out_of_memory_inside_allreduce_many(run_ranks, backend):
    job = run_ranks(2, "-c", SCRIPT, backend)
    assert sorted(job.stdout.split()) == ["0:MemoryError", "1:PeerError"], job.stderr


INTRUSION = """
import os, sys, threading
import numpy as np
import mpicoll

comm = mpicoll.init(timeout=20)
xs, run = [np.ones(4), np.ones(4)], comm._run
comm.allreduce_many(xs)

def attempt():
    try:
        print("got", comm.allreduce_many(xs))
    except (TimeoutError, mpicoll.MpicollError) as error:
        # In one piece, or the other rank's line could come between the words.
        os.write(1, f"{comm.rank}:{type(error).__name__} {'two threads' in str(error)}\\n".encode())

def meet_then_intrude(*arguments):
    comm._run = run
    run(*arguments)
    if sys.argv[1] == "handler":
        raise TimeoutError
    (thread := threading.Thread(target=attempt)).start()
    thread.join()

if comm.rank == 0:
    comm._run = meet_then_intrude
attempt()
"""


@pytest.mark.parametrize(
    ("intruder", "report"), [("handler", "0:TimeoutError"), ("thread", "0:MpicollError True")]
)
def test_an_intrusion_between_the_steps_breaks_the_ring(run_ranks, intruder, report):
    output = run_ranks(2, "-c", INTRUSION, intruder).stdout
    assert report in output and "1:PeerError" in output and "got" not in output
