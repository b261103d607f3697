"""The suite's cases as pytest tests. Run pytest on every rank, as in `mpiexec -n 3 pytest`."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import ClassVar

import pytest

from . import known, text
from .cases import Case
from .catalogue import select, unmatched
from .outputs import Outputs
from .results import DEFAULT_TIMEOUT, Options
from .suite import Suite


class Conformance:
    """Subclass it as `TestSomething`. The attributes are the options of `mpicoll conformance`."""

    backend: ClassVar[str] = "auto"
    full: ClassVar[bool] = False
    cases: ClassVar[str | Sequence[str]] = ()
    """Ids or patterns; by default all."""
    known_failures: ClassVar[str | Path | None] = None
    require_native: ClassVar[bool] = False
    arrays: ClassVar[str | None] = None
    seed: ClassVar[int] = 0
    timeout: ClassVar[float] = DEFAULT_TIMEOUT

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Make a test of each case."""
        if "case" in metafunc.fixturenames:
            cases = select(self.full, [self.cases] if isinstance(self.cases, str) else self.cases)
            metafunc.parametrize("case", cases, ids=[case.id for case in cases])

    @pytest.fixture(scope="class")
    @classmethod
    def suite(cls, pytestconfig: pytest.Config) -> Iterator[Suite]:
        """The run that the class's tests share."""
        backend = cls.backend.strip().lower()
        options = Options(backend, cls.seed, cls.timeout, cls.require_native, cls.arrays)
        known_failures = Path(cls.known_failures) if cls.known_failures else None
        # Captured output would be lost if the backend crashed or hung.
        capture = pytestconfig.pluginmanager.getplugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            suite = Suite(options, Outputs("cut-short"), known_failures)
        with suite:
            yield suite
        for result in suite.report.results:
            if result.case is None:
                pytest.fail(f"{result.name}\n{text.failure(suite.report, result)}", pytrace=False)

    def test_case(self, suite: Suite, case: Case, request: pytest.FixtureRequest) -> None:
        """One case. Each rank reports what all ranks found."""
        if not suite.applies(case):
            pytest.skip("only for host arrays")
        result = suite.run(case)
        request.node.user_properties.append(("path", result.path))
        if result.status == "failed":
            pytest.fail(text.failure(suite.report, result), pytrace=False)
        if result.status == "known-failure":
            pytest.xfail(str(result.reason))
        if result.status != "passed":
            pytest.skip(f"{result.status}: {result.reason}")

    def test_something_ran(self, suite: Suite) -> None:
        """A backend that supports nothing must not pass by skipping everything."""
        patterns = [self.cases] if isinstance(self.cases, str) else self.cases
        unused = unmatched(select(self.full, patterns), patterns)
        for each in [*unused, *known.unmatched(suite.report.known)]:
            warnings.warn(f"{each} matches no case", stacklevel=1)
        if suite.report.nothing_ran:
            pytest.fail("nothing ran: each case was unsupported or skipped", pytrace=False)
