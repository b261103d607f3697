"""The `mpicoll` command with a fault on the last rank: `faulty_cli.py FAULT COMMAND ...`."""

import os
import sys
import time

from mpicoll import Communicator, runtime
from mpicoll.cli import main
from tests.jobs.faults.ordering import only_silent

fault = sys.argv.pop(1)
is_rank_1 = os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1"


def spoil(name, damage):
    real = getattr(Communicator, name)

    def method(comm, *arguments, **options):
        result = real(comm, *arguments, **options)
        if options.get("out") is not None and is_last_rank():
            damage(options["out"])
        return result

    setattr(Communicator, name, method)


def is_last_rank():
    everyone = runtime.load_mpi().COMM_WORLD
    return everyone.rank == everyone.size - 1


if fault == "wrong":
    spoil("alltoall", lambda out: out[-1:].fill(-7))
elif fault == "stalled":
    only_silent(2).start()
    spoil("alltoall", lambda out: time.sleep(600))
elif fault == "slow":
    spoil("allreduce", lambda out: time.sleep(0.1 if out.nbytes == 1 << 20 else 0))
elif fault == "slow-links":
    spoil("sendrecv", lambda out: time.sleep(0.3 if out.nbytes == 1 << 18 else 0))
elif fault == "absent" and is_rank_1:
    time.sleep(600)
elif fault == "setting" and is_rank_1:
    os.environ["MPICOLL_TIMEOUT"] = "soon"
main(prog_name="mpicoll")
