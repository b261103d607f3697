"""Start ranks with the mpiexec that belongs to the loaded MPI library."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from ..errors import UnavailableError
from . import job, load_mpi

# Per vendor: what its `mpiexec --version` prints, and the name Debian gives that launcher.
_LAUNCHERS = {
    "MPICH": ("HYDRA", "mpiexec.mpich"),
    "Open MPI": ("Open MPI|OpenRTE", "mpiexec.openmpi"),
    "Intel MPI": (r"Intel\(R\) MPI", "mpiexec.hydra"),
}

# Open MPI refuses root, and more ranks than cores. Other libraries ignore these.
_OPEN_MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}

# A variable that each launcher gives its ranks. Launchers that run inside Slurm come first.
_RANK_VARIABLES = {
    "OMPI_COMM_WORLD_RANK": "Open MPI's mpiexec",
    "MPI_LOCALRANKID": "Hydra (MPICH's or Intel's mpiexec)",
    "PMI_RANK": "a PMI launcher, such as srun",
    "PMIX_RANK": "a PMIx launcher, such as srun",
}


def started_by() -> str | None:
    """Name the MPI launcher that started this process, if one did."""
    present = set(os.environ)
    if not present & {"PMI_RANK", "PMI_ID"}:  # Intel MPI also sets it in a process that is alone.
        present.discard("MPI_LOCALRANKID")
    if job.is_in_slurm_terminal():  # These are the shell's.
        present -= {"PMI_RANK", "PMIX_RANK"}
    return next((name for key, name in _RANK_VARIABLES.items() if key in present), None)


def library_name() -> str:
    """Return the loaded MPI library's vendor and version, as in 'MPICH 5.0.2'."""
    vendor, version = load_mpi().get_vendor()
    return f"{vendor} {'.'.join(map(str, version))}"


def library_path() -> Path | None:
    """Return the file of the loaded MPI library, unless it is linked in under another name."""
    load_mpi()
    found = re.search(r" (/.*/libmpi\w*\.so[.\d]*)$", Path("/proc/self/maps").read_text(), re.M)
    return Path(found[1]) if found else None


@functools.cache
def find_mpiexec() -> str:
    """Return the launcher of the loaded MPI library; another's would start worlds of one rank."""
    banner, own_name = _LAUNCHERS.get(load_mpi().get_vendor()[0], ("", "mpiexec"))
    for candidate in _candidates(["mpiexec", own_name]):
        version = subprocess.run(
            [candidate, "--version"],
            env=launch_environment(candidate),
            capture_output=True,
            text=True,
            timeout=30,
        )
        if re.search(banner, version.stdout):
            return candidate
    raise UnavailableError(
        f"found no mpiexec of {library_name()} beside {library_path()} or on PATH. "
        "Put it on PATH, or start the command with your site's launcher and without -n"
    )


def launch_environment(mpiexec: str) -> dict[str, str]:
    """Return this process's environment, with what `mpiexec` needs to start ranks anywhere."""
    path = os.pathsep.join([os.path.dirname(mpiexec), *os.get_exec_path()])
    return {**_OPEN_MPI_SETTINGS, **os.environ, "PATH": path}


def exec_ranks(count: int, command: Sequence[str]) -> NoReturn:
    """Replace this process by a launcher that runs `command` on `count` ranks."""
    mpiexec = find_mpiexec()
    os.execve(mpiexec, [mpiexec, "-n", str(count), *command], launch_environment(mpiexec))


def _candidates(names: list[str]) -> Iterator[str]:
    library = library_path()
    # The library lies in PREFIX/lib, or one folder deeper.
    beside = [str(prefix / "bin") for prefix in library.parents[1:3]] if library else []
    for folder in [*beside, *os.get_exec_path()]:
        yield from filter(None, (shutil.which(name, path=folder) for name in names))
