"""The variables that `mpicoll run` gives a rank, from its launcher's. MPI has not started yet."""

import os

from ...runtime import launch, torchrun

# The rank, the number of ranks, and the same on this host. Launchers that run inside Slurm first.
_LAUNCHERS = (
    "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK "
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS",
    "SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_LOCALID SLURM_STEP_TASKS_PER_NODE",
)
_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def choose_master() -> None:
    """Before ranks are started on this host: give them all one address to meet at."""
    _set_missing(MASTER_ADDR="127.0.0.1", MASTER_PORT=torchrun._free_port())


def describe_job() -> None:
    """Set those of torchrun's variables that are missing, and known without communication."""
    if (place := _place()) is not None:
        rank, size, local_rank, local_size = place
        local_rank = rank if local_size == size else local_rank  # Open MPI's go in another order.
        _set_missing(RANK=rank, WORLD_SIZE=size, LOCAL_RANK=local_rank, LOCAL_WORLD_SIZE=local_size)
        _set_missing(ROLE_RANK=rank, ROLE_WORLD_SIZE=size, ROLE_NAME="default")
        if local_size == size:
            _set_missing(GROUP_RANK=0, GROUP_WORLD_SIZE=1, MASTER_ADDR="127.0.0.1")
        if size == 1:
            choose_master()


def share_threads() -> None:
    """Divide the host's cores among its ranks, unless the user has given a number of threads."""
    ranks = os.getenv("LOCAL_WORLD_SIZE", "")
    if not ranks.isdecimal() or int(ranks) <= 1 or any(map(os.getenv, _THREADS)):
        return
    # The launcher has the cores of all its ranks, even if it binds each to some of them.
    own = os.sched_getaffinity(0)
    share = min(len(own), len(own | os.sched_getaffinity(os.getppid())) // int(ranks))
    os.environ["OMP_NUM_THREADS"] = str(max(share, 1))


def _place() -> tuple[int, int, int, int] | None:
    for names in _LAUNCHERS:
        if all(values := [os.getenv(name, "") for name in names.split()]):
            rank, size, local_rank = map(int, values[:3])
            return rank, size, local_rank, _ranks_here(values[3])
    return None if launch.started_by() else (0, 1, 0, 1)


def _ranks_here(text: str) -> int:
    """A number, or Slurm's list of one for each host, such as '4(x2),3'."""
    counts: list[int] = []
    for item in text.split(","):
        count, _, times = item.rstrip(")").partition("(x")
        counts += [int(count)] * int(times or 1)
    return counts[int(os.environ["SLURM_NODEID"])] if len(counts) > 1 else counts[0]


def _set_missing(**values: object) -> None:
    os.environ.update({name: str(value) for name, value in values.items() if not os.getenv(name)})
