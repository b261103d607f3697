"""What asynchronous calls cost, and how much of one hides behind a step that waits.

mpiexec -n 2 python benchmarks/asynchronous.py
"""

import asyncio
import time
from collections.abc import Callable

import numpy as np
from rounds import Step, medians

import mpicoll
from mpicoll.commands.commandline import echo, format_table

OVERLAP_BYTES = 64 << 20


def small_calls(comm: mpicoll.Communicator) -> dict[str, Step]:
    x, out, outs = np.ones(2, np.float32), np.empty(2, np.float32), np.empty((16, 2), np.float32)
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    loop = asyncio.new_event_loop()

    def sixteen() -> None:
        for work in [comm.allreduce(x, out=each, async_op=True) for each in outs]:
            work.wait()

    def receive_and_send() -> None:
        receive = comm.recv(before, out=out, async_op=True)
        comm.send(x, after, async_op=True).wait()
        receive.wait()

    return {
        "allreduce": lambda: comm.allreduce(x, out=out),
        "asynchronous allreduce, wait()": lambda: comm.allreduce(x, out=out, async_op=True).wait(),
        "16 of them, then their waits": sixteen,
        "asynchronous allreduce, wait_any": lambda: mpicoll.wait_any(
            [comm.allreduce(x, out=out, async_op=True)]
        ),
        "asynchronous allreduce, await": lambda: loop.run_until_complete(
            comm.allreduce(x, out=out, async_op=True)
        ),
        "asynchronous recv and send, their waits": receive_and_send,
    }


def overlap(comm: mpicoll.Communicator, start: Callable[[], mpicoll.Work]) -> list[str]:
    """A row for `start`'s call beside a step that sleeps for as long as the call takes."""
    seconds = medians(comm, {"call": lambda: start().wait()})["call"]

    def together() -> None:
        work = start()
        time.sleep(seconds)
        work.wait()

    steps = {"call": lambda: start().wait(), "step": lambda: time.sleep(seconds), "both": together}
    call, step, both = medians(comm, steps).values()
    hidden = (call + step - both) / min(call, step)
    return [*(f"{each * 1e3:.1f}" for each in (call, step, both)), f"{hidden:.0%}"]


def main() -> None:
    comm = mpicoll.init()
    echo(f"{comm.size} ranks, backend {comm.backend}\n")
    rows = [(name, f"{each * 1e6:.1f}") for name, each in medians(comm, small_calls(comm)).items()]
    echo(format_table([("8 B", "µs"), *rows]) + "\n")

    x = np.ones(OVERLAP_BYTES // 4, np.float32)
    out = np.empty_like(x)
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    calls = {
        "allreduce": lambda: comm.allreduce(x, out=out, async_op=True),
        "sendrecv": lambda: comm.sendrecv(x, after, before, out=out, async_op=True),
    }
    heading = (f"{OVERLAP_BYTES >> 20} MiB", "call, ms", "step, ms", "both, ms", "hidden")
    echo(format_table([heading, *([name, *overlap(comm, call)] for name, call in calls.items())]))


if __name__ == "__main__":
    main()
