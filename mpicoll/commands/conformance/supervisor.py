"""Starting the ranks for `-n`, and outliving them.

After a crash a launcher may exit, with a status of its own, before the witness has spoken. So the
witness leaves its report in a file, and this process prints it.
"""

import fcntl
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import NoReturn

from ...conformance.witness import REPORT_VARIABLE
from ...runtime import launch
from ..commandline import ExitStatus, RankCommand


class SupervisedCommand(RankCommand):
    """A command whose `-n` waits for the launcher, and then for the witness."""

    def start_ranks(self, count: int, command: Sequence[str]) -> NoReturn:
        mpiexec = launch.find_mpiexec()
        forwarded: list[int] = []

        def forward(number: int, frame: object) -> None:
            forwarded.append(number)
            job.send_signal(number)

        with tempfile.NamedTemporaryFile(prefix="mpicoll-") as words:
            environment = launch.launch_environment(mpiexec) | {REPORT_VARIABLE: words.name}
            job = subprocess.Popen([mpiexec, "-n", str(count), *command], env=environment)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, forward)
            status = job.wait()
            fcntl.flock(words, fcntl.LOCK_EX)
            if sys.stdout.buffer.write(words.read()):
                status = ExitStatus.FAILED
        sys.exit(128 + forwarded[0] if forwarded else status)
