"""Shares the cores between pytest-xdist's workers, so that no rank spins against another job's.

Most jobs spend their time starting or asleep, and run on their worker's own cores. What needs its
ranks to run at the same instant takes all cores, while the other workers wait.
"""

import fcntl
import os
import re
from contextlib import contextmanager
from pathlib import Path

import pytest

MOST_WORKERS = 4
_SHARE = pytest.StashKey["Share"]()
_ON_SEVERAL_RANKS = re.compile(r"\[n=(?!1\])[\d+]+\]$")


class Share:
    """One worker's cores."""

    def __init__(self, index, workers, folder):
        self.every = sorted(os.sched_getaffinity(0))
        self.own = self.every[index % len(self.every) :: workers]
        self.folder = folder
        os.sched_setaffinity(0, self.own)

    @contextmanager
    def take(self, whole):
        with (self.folder / "queue").open("w") as queue, (self.folder / "cores").open("w") as lock:
            # Through the queue, so that a worker which waits for all cores is not overtaken.
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(lock, fcntl.LOCK_EX if whole else fcntl.LOCK_SH)
            fcntl.flock(queue, fcntl.LOCK_UN)
            os.sched_setaffinity(0, self.every if whole else self.own)
            try:
                yield
            finally:
                os.sched_setaffinity(0, self.own)
                fcntl.flock(lock, fcntl.LOCK_UN)


@contextmanager
def taken(config, whole):
    """Hold this worker's cores, or with `whole` all of them. Without workers, do nothing."""
    if _SHARE in config.stash:
        with config.stash[_SHARE].take(whole):
            yield
    else:
        yield


def pytest_configure(config):
    config.addinivalue_line("markers", "all_cores: a job that runs alone, on every core")
    if worker := getattr(config, "workerinput", None):
        index, folder = int(worker["workerid"].removeprefix("gw")), Path(config.option.basetemp)
        config.stash[_SHARE] = Share(index, worker["workercount"], folder.parent)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    if getattr(item, "batch", None):  # Its launch takes the cores.
        return (yield)
    with taken(item.config, whole=bool(item.get_closest_marker("all_cores"))):
        return (yield)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return min(len(os.sched_getaffinity(0)), MOST_WORKERS)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadScopeScheduling

    class ByLaunch(LoadScopeScheduling):
        """Tests that share a launch, or a file and so perhaps a job, go to one worker."""

        def _split_scope(self, nodeid):
            if _ON_SEVERAL_RANKS.search(nodeid):
                return "several ranks"
            return "one rank" if nodeid.endswith("[n=1]") else nodeid.split("::")[0]

    return ByLaunch(config, log)
