"""Kill, stop or interrupt a rank at a random moment of a stress run.

python -m tests.jobs.faults.injection FIRST_SEED COUNT
"""

import os
import re
import subprocess
import sys
import time
from random import Random
from typing import NamedTuple

import mpicoll
from mpicoll.commands.stress.runner import Run
from tests.jobs.faults.waits import hide_from_launcher, say

TIMEOUT = 1
KINDS = ("kill", "stop", "kill unseen by the launcher", "stop and wake", "interrupt")


class Injection(NamedTuple):
    kind: str
    backend: str
    ranks: int
    victim: int
    delay: float
    pause: float

    @classmethod
    def of(cls, seed):
        random = Random(seed)
        ranks, backend = random.randint(2, 4), ("shm", "reference")[seed % 2]
        # Woken at about the time that the others give up, and let go of their arrays.
        delay, pause = random.uniform(0, 1), TIMEOUT + random.uniform(0.3, 1)
        return cls(KINDS[seed % len(KINDS)], backend, ranks, random.randrange(ranks), delay, pause)


def as_rank(seed):
    plan = Injection.of(seed)
    if "unseen" in plan.kind:
        hide_from_launcher()
    world, me = mpicoll.init(backend=plan.backend), os.getpid()
    world.timeout = TIMEOUT if "stop" in plan.kind else 60
    if world.rank == plan.victim:
        script = {
            "stop": f"kill -STOP {me}",
            "stop and wake": f"kill -STOP {me}; sleep {plan.pause}; kill -CONT {me}",
            "interrupt": f"kill -INT {me}",
        }.get(plan.kind, f"kill -KILL {me}")
        # From outside, so that it can come at any instruction.
        subprocess.Popen(["sh", "-c", f"sleep {plan.delay}; date +'fault at %s.%N'; {script}"])
    try:
        run = Run(world, seed, 1 << 20, lambda text: say("WRONG", text))
        run.perform(6000 if "wake" in plan.kind else 10**9)
        say("finished")
    except mpicoll.MpicollError as error:
        say(f"caught {type(error).__name__}: {error}")
        time.sleep(0.3)


def inject(seed):
    """Run one job, and check how it ends. Returns the seconds from the fault to that end."""
    from tests.harness.jobs import run_ranks

    plan = Injection.of(seed)
    job = run_ranks(plan.ranks, "-m", __spec__.name, seed, timeout=60)
    ended, output = time.time(), f"{plan}\n{job.stdout}{job.stderr}"
    assert "WRONG" not in job.stdout and "MismatchError" not in output, output
    assert set(re.findall(r"uncaught (\w+)", output)) <= {"KeyboardInterrupt"}, output
    assert not re.search(r"Segmentation|Bus error|signal (7|11)\b", output), output
    if "wake" in plan.kind and job.stdout.count("finished") == plan.ranks:
        return 0
    assert job.returncode != 0, output
    if "stop" in plan.kind:
        assert "no progress for" in output, output
    return ended - float(re.search(r"fault at (\S+)", output)[1])


if __name__ == "__main__":
    first, *count = map(int, sys.argv[1:])
    if not count:
        as_rank(first)
    for seed in range(first, first + sum(count)):
        say(seed, Injection.of(seed)[:4], f"ended after {inject(seed):.1f} s")
