"""What the launcher's variables and processes tell about the job, before MPI can."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..errors import MpicollError, PeerError, UnavailableError

# What launchers tell each process about the job's size, innermost launcher first. Batch systems'
# own counts, such as SLURM_NTASKS, are also set for a script that is alone on purpose.
_SIZE_VARIABLES = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpiexec",
    "PMI_SIZE": "MPICH's or Intel MPI's mpiexec",
    "SLURM_STEP_NUM_TASKS": "srun",
}
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
# The process that starts a host's ranks, and the variables that give their count and places.
_HYDRA = "MPI_LOCALNRANKS", "MPI_LOCALRANKID"
_OPEN_MPI = "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"
_DAEMONS = {"hydra_pmi_proxy": _HYDRA, "prterun": _OPEN_MPI, "prted": _OPEN_MPI}
_STARTING_TIME = 2.0
"""A launcher is taken to have started all it will once it has started none for this long."""
_TAKEN = "MPICOLL_RANK_PID"
_REFUSALS = "cannot join the job", "sees this one as rank 0 of 1"
_LAUNCHER_PREFIXES = (
    *("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "MPI_LOCAL"),
    *("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "WORLD_SIZE", _TAKEN),
)


def whoami() -> str:
    """This process, as its launcher numbers it."""
    rank = next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0")
    return f"rank {rank} on {socket.gethostname()}"


def is_hydra_rank() -> bool:
    """Whether MPICH's or Intel's mpiexec started this very process, as one of several."""
    with suppress(OSError):
        return _DAEMONS.get(_name(os.getppid())) is _HYDRA and os.getenv("PMI_SIZE", "1") != "1"
    return False


def have_hydra_abort(status: int, seconds: float) -> None:
    """Have a child do as MPI_Abort does, after `seconds`, unless the job has ended by then.

    After a mere exit Hydra waits to hear from every host, even from one that is cut off.
    """
    if is_hydra_rank() and (link := os.getenv("PMI_FD")):
        words = ["sh", "-c", f"sleep {seconds}; echo cmd=abort exitcode={status}"]
        with suppress(OSError):
            os.posix_spawnp(
                "sh", words, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, int(link), 1)]
            )


def is_in_slurm_terminal() -> bool:
    """Whether this is the one task of `srun --pty` that has the terminal, or a child of it."""
    has_terminal = any(name.startswith("SLURM_PTY_") for name in os.environ)
    return has_terminal and os.environ.get("SLURM_PROCID", "0") == "0"


def is_refusal(error: MpicollError) -> bool:
    """Whether `error` says that this process is not the rank that its variables describe."""
    return any(words in str(error) for words in _REFUSALS)


def go_alone() -> None:
    """Drop the launcher's variables, so that this process starts as a world of one rank."""
    for name in [name for name in os.environ if name.startswith(_LAUNCHER_PREFIXES)]:
        del os.environ[name]


def take_place() -> None:
    """Let child processes know that the launcher's variables, which they inherit, are spent."""
    os.environ[_TAKEN] = str(os.getpid())


def refuse_child_of_rank() -> None:
    """Raise if starting MPI here would mean posing as the rank that started this process."""
    if _TAKEN in os.environ and any(name in os.environ for name in _RANK_VARIABLES):
        with suppress(OSError):
            for pid in _ancestors():
                if str(pid) == os.environ[_TAKEN]:
                    break
                if _name(pid) in _DAEMONS:  # A job of its own, which a rank has launched.
                    return
        raise MpicollError(
            f"this process is a child of {whoami()}, and cannot join the job. If multiprocessing "
            "started it, call mpicoll.init() under `if __name__ == '__main__':`"
        )


def refuse_wrong_launcher(library: str) -> None:
    """For a world of one rank: raise if a launcher meant it to have more."""
    sizes = [(name, by) for name, by in _SIZE_VARIABLES.items() if name in os.environ][:1]
    if is_in_slurm_terminal():  # Its step's size is what the shell may use.
        sizes = [(name, by) for name, by in sizes if name != "SLURM_STEP_NUM_TASKS"]
    if "RANK" in os.environ:
        sizes.append(("WORLD_SIZE", "torchrun or a launcher like it"))
    for variable, launcher in sizes:
        size = os.environ.get(variable, "")
        if size.isdecimal() and int(size) > 1:
            raise UnavailableError(
                f"{launcher} started {size} processes ({variable}={size}), but the loaded "
                f"{library} sees this one as rank 0 of 1. Start the job with that library's own "
                "mpiexec (`mpicoll info` shows it), or with srun --mpi=pmix or pmi2. For a "
                "process that is alone on purpose, use mpicoll.init(MPI.COMM_SELF)"
            )


class RollCall:
    """Finds ranks of this host that exited before starting MPI, which launchers let pass."""

    def __init__(self) -> None:
        self._absent: set[int] = set()
        self._since = 0.0

    def check(self) -> None:
        absent: set[int] = set()
        with suppress(OSError, KeyError, ValueError):  # Then nothing is known.
            absent = _absent_ranks()
        if absent != self._absent:
            self._absent, self._since = absent, time.monotonic()
        elif absent and time.monotonic() - self._since >= _STARTING_TIME:
            raise PeerError(
                f"init: local rank {', '.join(map(str, sorted(absent)))} on "
                f"{socket.gethostname()} exited without calling mpicoll.init, while {whoami()} "
                "was waiting for it in MPI_Init"
            )


def _absent_ranks() -> set[int]:
    daemon = next(pid for pid in _ancestors() if _name(pid) in _DAEMONS)
    count, place = _DAEMONS[_name(daemon)]
    absent = set(range(int(os.environ[count])))
    for thread in Path(f"/proc/{daemon}/task").iterdir():
        for child in map(int, (thread / "children").read_text().split()):
            if "zombie" not in _entries(child, "status", "\n", ":")["State"]:
                absent.discard(int(_entries(child, "environ", "\0", "=")[place]))
    return set() if int(os.environ[place]) in absent else absent


def _ancestors() -> Iterator[int]:
    """The parent, and on past wrapper scripts. Above process 1 this raises OSError."""
    pid = os.getppid()
    while True:
        yield pid
        pid = int(_entries(pid, "status", "\n", ":")["PPid"])


def _name(pid: int) -> str:
    return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()


def _entries(pid: int, file: str, between: str, within: str) -> dict[str, str]:
    text = Path(f"/proc/{pid}/{file}").read_text(errors="replace")
    return dict(entry.partition(within)[::2] for entry in text.split(between))
