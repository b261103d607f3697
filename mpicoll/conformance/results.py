"""What a run is asked to do, and what it finds."""

import shlex
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from .cases import Case
from .catalogue import matches
from .compare import Fault
from .known import Entry

Status = Literal["passed", "failed", "unsupported", "known-failure", "skipped"]
STATUSES: tuple[Status, ...] = ("passed", "failed", "unsupported", "known-failure", "skipped")
DEFAULT_TIMEOUT = 60.0


@dataclass(frozen=True)
class Options:
    """What the command line and pytest both let a user choose."""

    backend: str = "auto"
    seed: int = 0
    timeout: float = DEFAULT_TIMEOUT
    """The seconds that one case may take."""
    require_native: bool = False
    arrays: str | None = None
    """The library whose device arrays are passed."""


@dataclass
class Result:
    """How a case went on all ranks. Without a `case` it is the backend's start or close."""

    name: str
    case: Case | None
    status: Status = "passed"
    path: str | None = None
    reason: str | None = None
    """Why it is unsupported, known to fail or skipped; else the backend's word on its path."""
    faults: list[Fault] = field(default_factory=list)
    seconds: float = 0.0


@dataclass
class Report:
    """A run, as far as it has got."""

    options: Options
    ranks: int
    mpi: str
    known: list[Entry]
    backend: str
    """The name that `auto` stood for, once that is known."""
    device: str | None = None
    exact_order: bool | None = None
    planned: int = 0
    results: list[Result] = field(default_factory=list)
    stopped: str | None = None
    """Why the run ended before its last case."""

    @property
    def counts(self) -> dict[str, int]:
        """How many results have each status."""
        counted = Counter(result.status for result in self.results)
        return {status: counted[status] for status in STATUSES}

    @property
    def not_run(self) -> int:
        """How many planned cases the run did not reach."""
        return max(0, self.planned - sum(result.case is not None for result in self.results))

    @property
    def nothing_ran(self) -> bool:
        """Whether the backend has not been tried at all."""
        return all(result.status in ("unsupported", "skipped") for result in self.results)

    @property
    def ok(self) -> bool:
        """Whether the backend conforms, as far as the run shows."""
        return not (self.nothing_ran or self.counts["failed"])

    def outdated(self) -> list[str]:
        """The known-failure patterns under which cases passed and none failed."""
        found = []
        for entry in self.known:
            statuses = {each.status for each in self.results if matches(each.name, [entry.pattern])}
            if "passed" in statuses and not statuses & {"failed", "known-failure"}:
                found.append(entry.pattern)
        return found

    def command(self, result: Result) -> str:
        """The command that repeats just this result."""
        options, defaults = self.options, Options()
        words = ["mpicoll", "conformance", "--backend", self.backend, "-n", str(self.ranks)]
        words += ["--case", result.name] if result.case else []
        words += ["--seed", str(options.seed)] if options.seed != defaults.seed else []
        words += (
            ["--timeout", f"{options.timeout:g}"] if options.timeout != defaults.timeout else []
        )
        words += ["--arrays", options.arrays] if options.arrays else []
        words += ["--require-native"] if options.require_native else []
        return shlex.join(words)
