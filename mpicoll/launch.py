"""Start ranks with the mpiexec that belongs to the loaded MPI library."""

import os
import shutil
import sysconfig

from mpicoll.errors import UnavailableError

# Open MPI refuses root, and more ranks than cores. Other libraries ignore these.
_OPEN_MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def find_mpiexec() -> str:
    """Return the path of the launcher for the MPI library that mpi4py loads."""
    found = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if found is None:
        raise UnavailableError("found no mpiexec")
    return found


def launch_environment(mpiexec: str) -> dict[str, str]:
    """Return this process's environment, with what `mpiexec` needs to start ranks anywhere."""
    path = os.pathsep.join([os.path.dirname(mpiexec), *os.get_exec_path()])
    return {**_OPEN_MPI_SETTINGS, **os.environ, "PATH": path}
