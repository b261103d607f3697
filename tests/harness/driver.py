"""Run the pytest-mpi tests under mpiexec and present each result as an ordinary test."""

import json
import tempfile
from pathlib import Path

import pytest

from tests.harness import cores
from tests.harness.jobs import run_ranks

MOST_LAUNCHES = 8  # each failure costs one, and a broken build should not cost hours
JOB_SECONDS = 900


class Batch:
    """The selected tests on one rank count. They share a launch for as long as none fails."""

    def __init__(self, config, hosts):
        """`hosts` gives the number of ranks on each host; several are loopback hosts."""
        self.config = config
        self.hosts = hosts
        self.size = sum(hosts)
        self.label = f"n={'+'.join(map(str, hosts))}"
        self.pending = []
        self.results = {}
        self.launches = 0

    def result(self, nodeid):
        """Return the test's outcome and text, launching ranks if it has not run yet."""
        while nodeid not in self.results:
            if self.launches == MOST_LAUNCHES:
                return "failed", f"not run: {MOST_LAUNCHES} launches of {self.size} ranks failed"
            self.launches += 1
            with tempfile.TemporaryDirectory() as folder, cores.taken(self.config, self.size > 1):
                self._launch(Path(folder))
        return self.results[nodeid]

    def _launch(self, folder):
        (folder / "plan").write_text(json.dumps(self.pending))
        job = run_ranks(
            self.size,
            *(
                "-m",
                "pytest",
                "--with-mpi",
                "--exhaustive",
                "-q",
                "--tb=short",
                "-pno:cacheprovider",
            ),
            "-pno:xdist",
            f"--rank-reports={folder}",
            f"--hang-seconds={self.config.option.hang_seconds}",
            *dict.fromkeys(nodeid.split("::")[0] for nodeid in self.pending),
            timeout=JOB_SECONDS,
            hosts=self.hosts if len(self.hosts) > 1 else None,
            cwd=self.config.rootpath,
        )
        logs = [_read_log(folder / f"{rank}.jsonl") for rank in range(self.size)]
        ending = f"mpiexec exited with {job.returncode}\n{job.stdout[-3000:]}{job.stderr[-3000:]}"
        while self.pending:
            nodeid = self.pending.pop(0)
            self.results[nodeid] = _merge([log.get(nodeid) for log in logs], folder, ending)
            if self.results[nodeid][0] == "failed":
                return
        if job.returncode:
            self.results[nodeid] = "failed", f"every test passed, but then {ending}"


class RanksItem(pytest.Item):
    """One test on one rank count."""

    def __init__(self, *, test, batch, **kwargs):
        super().__init__(**kwargs)
        self.test = test
        self.batch = batch
        batch.pending.append(test.nodeid)

    def runtest(self):
        outcome, text = self.batch.result(self.test.nodeid)
        if outcome == "failed":
            pytest.fail(text, pytrace=False)
        if outcome == "skipped":
            pytest.skip(text.removeprefix("Skipped: "))

    def reportinfo(self):
        return *self.test.reportinfo()[:2], self.name


def on_ranks(config, tests, layouts):
    """Return an item for each of `tests` on each of `layouts` that its marks allow."""
    return [
        RanksItem.from_parent(test.parent, name=f"{test.name}[{b.label}]", test=test, batch=b)
        for b in [Batch(config, hosts) for hosts in layouts]
        for test in tests
        if runs_on(test, b.size)
    ]


def runs_on(test, size):
    """Whether the test's marks, `mpi(min_size=n)` and `ranks(n, ...)`, allow `size` ranks."""
    enough = all(size >= mark.kwargs.get("min_size", 1) for mark in test.iter_markers("mpi"))
    return enough and all(size in mark.args for mark in test.iter_markers("ranks"))


def _read_log(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {nodeid: (outcome, text) for nodeid, outcome, text in map(json.loads, lines)}


def _merge(records, folder, ending):
    """Make one outcome of the ranks' records; None is a rank that never finished the test."""
    ranks = {"passed": [], "failed": [], "skipped": [], None: []}
    for rank, record in enumerate(records):
        ranks[record and record[0]].append(rank)
    if failed := ranks["failed"]:
        return "failed", f"failed on {_name(failed)}; rank {failed[0]}:\n{records[failed[0]][1]}"
    if unfinished := ranks[None]:
        stacks = [
            f"rank {path.stem} hung: {stack}"
            for path in sorted(folder.glob("*.stack"))
            if (stack := "\n".join(path.read_text().splitlines()[:12]))
        ]
        return "failed", "\n".join([f"did not finish on {_name(unfinished)}", *stacks, ending])
    return records[ranks["skipped"][0]] if ranks["skipped"] else ("passed", "")


def _name(ranks):
    return ", ".join(f"rank {rank}" for rank in ranks)
