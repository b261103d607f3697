"""Joining a job of which some host may never turn up."""

import faulthandler
import os
import subprocess
import sys

from .. import runtime, world
from ..communicator import Communicator

_SAY_UNLESS_STDIN_CLOSES = """
import select, sys
if not select.select([0], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[2], file=sys.stderr)
"""
_LONGEST_WATCH = 1e6


def start_world(timeout: float) -> Communicator:
    """Ring 0 on the reference, which is trusted with the verdicts on the other backends."""
    runtime.load_mpi()
    seconds = min(timeout, _LONGEST_WATCH)
    message = (
        f"mpicoll: MPI has not started on {os.uname().nodename} after {timeout:g} s. "
        "Look for a host that does not print this: its ranks have not joined the job"
    )
    # MPI_Init has no timeout and keeps the GIL, so no thread of ours could speak or end it.
    herald = [sys.executable, "-IS", "-c", _SAY_UNLESS_STDIN_CLOSES, str(seconds), message]
    with subprocess.Popen(herald, stdin=subprocess.PIPE), open(os.devnull, "w") as nowhere:
        faulthandler.dump_traceback_later(seconds + 1, exit=True, file=nowhere)
        try:
            runtime.start_mpi()
        finally:
            faulthandler.cancel_dump_traceback_later()
    return world.init(backend="reference", timeout=timeout)
