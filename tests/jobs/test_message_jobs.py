"""Messages in jobs of their own: across hosts, past the limit, in small pipes and by a plug-in."""

from mpicoll.kernels.native.mail_records import pipe_area
from mpicoll.settings import Settings
from tests.backends.installing import environment

PAST_THE_LIMIT = """
import time
import numpy as np
import mpicoll
from mpicoll.transport import cores

cores.DRAIN_LIMIT = 1 << 24
world = mpicoll.init(timeout=50)
for backend in ("shm", "reference"):
    comm, began = world.dup(backend=backend), time.monotonic()
    try:
        if comm.rank:
            comm.send(np.zeros(1 << 25, "u1"), 0, tag=1)
            comm.send(1, 0, tag=2)
        else:
            comm.recv(1, tag=2)
    except mpicoll.MpicollError as error:
        assert time.monotonic() - began < 40
        print(error, flush=True)
world.barrier()
"""

SMALL_PIPES = """
import numpy as np
import mpicoll
from mpicoll.kernels.native import mail_records

mail_records._SHARED_OUT_BYTES = 1
comm = mpicoll.init(backend="shm", timeout=50)
others = [rank for rank in range(comm.size) if rank != comm.rank]
assert comm._ring.mailbox.core.box.pipe_bytes == 4096

def message(length, source, dest):
    return np.arange(length) * 7 + 100 * source + dest

for length in (200_001, 3, 129, 5_000, 4_100, 70_000, 0, 200_001):
    sends = [comm.send(message(length, comm.rank, r), r, async_op=True) for r in others]
    for rank in others:
        assert np.array_equal(comm.recv(rank), message(length, rank, comm.rank)), length
comm.barrier()
for dest in range(1, comm.size):
    # With only the pipe's own 4 KiB this would need the receiver, which is outside mpicoll.
    if comm.rank == 0:
        comm.send(message(60_000, 0, dest), dest)
    comm._ring.family.MPI.COMM_WORLD.Barrier()
    if comm.rank == dest:
        assert np.array_equal(comm.recv(0), message(60_000, 0, dest))
    comm.barrier()
"""


def test_a_message_past_the_limit_gives_an_error_that_names_it(run_ranks):
    job = run_ranks(2, "-c", PAST_THE_LIMIT, timeout=120)
    assert job.stdout.count(f"a message of {1 << 25} bytes from rank 1") == 4, job.stderr
    assert job.stdout.count("past the limit of 0.015625 GiB") == 4


def test_more_peers_than_spare_buffers_share_them(run_ranks):
    job = run_ranks(6, "-c", SMALL_PIPES, timeout=120)
    assert job.returncode == 0, job.stderr


def test_a_large_rings_long_messages_get_the_buffer_of_a_small_rings():
    small, large = (pipe_area(size, Settings().chunk) for size in (2, 256))
    assert (large.spare_bytes, large.spare_fragment) == (small.pipe_bytes, small.fragment)
    assert large.nbytes < 5 << 20


def test_a_plug_ins_send_and_recv_carry_its_arrays(run_ranks, tmp_path):
    names = {name.lower(): f"tests.backends.pocket:{name}" for name in ("Pocket", "Silent")}
    script = "from tests.backends.pocket import main; main()"
    job = run_ranks(3, "-c", script, env=environment(tmp_path, names), timeout=120)
    assert job.returncode == 0, job.stderr


ACROSS_HOSTS = """
import numpy as np
import mpicoll
from mpi4py import MPI

for backend in ("twolevel", "reference"):
    with mpicoll.init(MPI.COMM_WORLD, backend=backend, timeout=50) as comm:
        other = 1 - comm.rank
        for nbytes in (0, 2049, 8000, 8001, 70_000, 512 << 10):
            x = (np.arange(nbytes) % 251).astype("u1")
            comm.send(sent := x + comm.rank, other)
            sent[:] = 0
            MPI.COMM_WORLD.Barrier()
            assert comm.probe().shape == (nbytes,)
            assert np.array_equal(comm.recv(other), x + other)
        lengths = (3, 400_000, 3, 2_000, 3_000_000, 3)
        works = [comm.recv(other, tag=tag, async_op=True) for tag in (5, 0)]
        for tag, length in enumerate(lengths):
            comm.send(np.arange(length) + comm.rank, other, tag=tag, async_op=tag % 2 == 1)
        found = {tag: comm.recv(other, tag=tag) for tag in (4, 2, 3, 1)}
        found |= {work.wait().size and work.tag: work.wait() for work in works}
        for tag, length in enumerate(lengths):
            assert np.array_equal(found[tag], np.arange(length) + other)
"""


def test_sends_that_end_alone_on_one_host_do_so_across_hosts(run_ranks):
    job = run_ranks(2, "-c", ACROSS_HOSTS, hosts=[1, 1], timeout=120)
    assert job.returncode == 0, job.stderr


BESIDE_A_CALLBACK = """
import time
import numpy as np
from mpi4py import MPI
import mpicoll

def add(given, total, datatype):
    time.sleep(0.02)  # Lets the GIL go, inside MPI.
    np.frombuffer(total)[:] += np.frombuffer(given)

comm, op = mpicoll.init(), MPI.Op.Create(add, commute=True)
other, x, y = 1 - comm.rank, np.arange(8.0) + comm.rank, np.empty(8)
for step in range(30):
    receive = comm.recv(other, async_op=True)
    send = comm.send(np.arange(1 << 17) + step + comm.rank, other, async_op=True)
    request = MPI.COMM_WORLD.Iallreduce(x, y, op)
    assert np.array_equal(receive.wait(), np.arange(1 << 17) + step + other)
    send.wait(), request.Wait()
    assert np.array_equal(y, 2 * np.arange(8.0) + 1)
"""


def test_messages_move_while_mpi_calls_back_into_python(run_ranks):
    job = run_ranks(2, "-c", BESIDE_A_CALLBACK, hosts=[1, 1], timeout=90)
    assert job.returncode == 0, job.stderr
