"""Workers for PyTorch's launchers. Each prints one line of JSON for each world that it starts.

    python torch_workers.py fork|spawn FOLDER CASE ...
    torchrun torch_workers.py torchrun FOLDER

Forked workers share one import of PyTorch, so most cases use them.
"""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import mpicoll.torch
from mpicoll.runtime import torch_launchers

FOLDER = Path(sys.argv[2])
FOR_EVER = 1000


def report(**facts):
    os.write(1, f"{json.dumps(facts)}\n".encode())


def start(rank, size, port):
    dist.init_process_group("mpicoll", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)


def set_variables(rank, size, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))


def describe(case, group=None):
    dist.all_reduce(x := torch.tensor([10 ** dist.get_rank()]), group=group)
    world = mpicoll.init()
    places = world.allgather_object([dist.get_rank(), world.local_rank, world.local_size])
    if world.rank == 0:
        report(case=case, total=x.item(), places=places, backend=world.backend)


def tcp(rank, size, port):
    start(rank, size, port)
    describe("tcp")
    if rank:  # Rank 0, which holds the store, is done first.
        time.sleep(0.3)


def file(rank, size, port):
    dist.init_process_group("mpicoll", f"file://{FOLDER}/{port}", rank=rank, world_size=size)
    describe("file")
    dist.destroy_process_group()


def env(rank, size, port):
    set_variables(rank, size, port)
    dist.init_process_group("mpicoll")
    describe("env")
    from mpi4py import MPI

    assert MPI.COMM_WORLD.allgather(rank) == list(range(size))
    MPI.Finalize()


def readme(rank, size, port):
    set_variables(rank, size, port)
    dist.init_process_group("mpicoll", init_method="mpicoll://")
    describe("readme")


def init_first(rank, size, port):
    set_variables(rank, size, port)
    assert mpicoll.init().rank == rank
    dist.init_process_group("mpicoll")
    describe("init_first")


def beside_gloo(rank, size, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    assert mpicoll.init().size == size
    describe("beside_gloo", dist.new_group(backend="mpicoll"))


def hosts(rank, size, port):
    os.environ["GROUP_RANK"] = str(rank % 2)
    start(rank, size, port)
    describe("hosts")


def raises(rank, size, port):
    start(rank, size, port)
    if rank == 1:
        raise ZeroDivisionError("the first cause")
    time.sleep(FOR_EVER)


def aborts(rank, size, port):
    start(rank, size, port)
    if rank == 1:
        mpicoll.init().abort(7)
    time.sleep(FOR_EVER)


def killed(rank, size, port):
    """On another host, and with no launcher that would end the others."""
    os.environ["GROUP_RANK"] = str(rank)
    start(rank, size, port)
    sys.stdout.write(json.dumps({"case": f"buffered {rank}"}) + "\n")
    dist.barrier()
    time.sleep(0.2)  # For the barrier's last messages to leave.
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(FOR_EVER if rank == 0 else 0)
    dist.barrier()


def saves(rank, size, port):
    """Both ranks are told to end, and only rank 0 has something to save first."""

    def save(*_):
        time.sleep(3)
        report(case="saved")
        os._exit(0)

    if rank == 0:
        signal.signal(signal.SIGTERM, save)
    start(rank, size, port)
    dist.barrier()
    signal.raise_signal(signal.SIGTERM)


def uninformed(rank, size, port):
    dist.init_process_group("mpicoll", init_method="mpicoll://")


def uninformed_init(rank, size, port):
    mpicoll.init()


def mpi4py_first(rank, size, port):
    from mpi4py import MPI  # noqa: F401

    start(rank, size, port)


def same_rank(rank, size, port):
    if rank == 0:  # The others must not be over and done with before it is there.
        connect = torch_launchers._connect
        torch_launchers._connect = lambda *given: time.sleep(1) or connect(*given)
    url = f"file://{FOLDER}/{port}"
    try:
        dist.init_process_group("mpicoll", url, rank=min(rank, 1), world_size=size)
    except mpicoll.PeerError as error:
        report(case="same_rank", **{str(rank): str(error)})


def launch(method, case):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    size = 3 if case in ("hosts", "same_rank", "killed") else 2
    job = mp.start_processes(globals()[case], (size, port), size, False, start_method=method)
    if case in ("killed", "saves"):
        for process in job.processes:
            process.join()
        return report(case=case, statuses=[process.exitcode for process in job.processes])
    try:
        while not job.join():
            pass
    except (mp.ProcessRaisedException, mp.ProcessExitedException) as error:
        report(case=case, error=str(error))


def under_torchrun():
    """Rank 1 fails while rank 0 is busy, and then the ranks are restarted."""
    dist.init_process_group("mpicoll")
    attempt = FOLDER / f"attempt of {dist.get_rank()}"
    is_first = not attempt.exists()
    attempt.touch()
    describe("first" if is_first else "second")
    dist.barrier()
    if is_first:
        if dist.get_rank() == 1:
            raise ZeroDivisionError("the first cause")
        time.sleep(FOR_EVER)
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "torchrun":
        under_torchrun()
    for name in sys.argv[3:]:
        launch(sys.argv[1], name)
