"""A run of the suite. All ranks make the same calls here, and all get the same results."""

import faulthandler
import os
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .. import lifecycle, runtime, world
from ..arrays import CPU
from ..errors import CollectiveTimeoutError, MpicollError, PeerError, UnavailableError
from ..kernels import registry
from ..runtime import launch
from . import known, rings
from .cases import COMPOSITE_DTYPES, DTYPES, Case, Setting
from .compare import Fault
from .judge import Judge
from .outputs import Outputs
from .results import Options, Report, Result
from .witness import CRASHED, GRACE, HUNG, Witness

_PATHS_BEST_FIRST = ("native", "widened", "staged", "fallback")


class BadRequest(ValueError):
    """The run cannot be made as it was asked for. Raised on all ranks."""


class _Raised(NamedTuple):
    """An exception on one rank."""

    fault: Fault
    timed_out: bool
    is_echo: bool
    """Whether it only tells of another rank's."""

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "_Raised":
        timed_out = isinstance(error, CollectiveTimeoutError)
        # The advice that follows in a timeout's message is for a user's own program.
        what = f"{type(error).__name__}: {error}".partition(". Its last collectives")[0]
        if not isinstance(error, MpicollError):
            frame = traceback.extract_tb(error.__traceback__)[-1]
            what += f" (at {frame.filename}:{frame.lineno})"
        fault = Fault(what, rank=rank, traceback="".join(traceback.format_exception(error)))
        return cls(fault, timed_out, isinstance(error, PeerError))


class _StepFailed(Exception):
    def __init__(self, errors: list[_Raised], fatal: bool) -> None:
        """It is `fatal` if the ranks cannot go on together."""
        self.errors, self.fatal = errors, fatal


class Suite:
    """Use it as a context manager: leaving it closes the backend and publishes the report."""

    def __init__(
        self, options: Options, outputs: Outputs, known_failures: Path | Sequence[Path] | None
    ) -> None:
        self._options, self._outputs = options, outputs
        mpi_world = runtime.start_mpi().COMM_WORLD
        try:
            self._control = world.init(mpi_world, backend="reference", timeout=options.timeout)
        except ValueError as error:
            raise BadRequest(str(error)) from None
        self._rings = rings.Rings(self._control, options.backend)
        self._witness: Witness | None = None
        self._stderr = os.dup(2)
        self.rank = self._control.rank
        try:
            entries = self._read_on_rank_0(known_failures)
            size = self._control.size
            self.report = Report(options, size, launch.library_name(), entries, options.backend)
            if self.rank == 0:
                self._witness = Witness(outputs, self.report)
            self._watched(Result("start-up", None), self._start)
        except BaseException:
            self._release()
            raise

    def __enter__(self) -> "Suite":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self._watched(Result("close", None), lambda _: self._step(self._rings.close_tested))
            if self._witness:
                self._outputs.publish(self.report)
                self._witness.dismiss()
            # A rank with a broken ring ends the job when it exits, so rank 0 goes first.
            self._control.barrier()
        self._release()

    def plan(self, cases: Sequence[Case]) -> list[Case]:
        """Those of `cases` that apply to the backend's device."""
        chosen = [case for case in cases if self.applies(case)]
        self.report.planned = len(chosen)
        if self._witness:
            self._witness.update(self.report)
        return chosen

    def applies(self, case: Case) -> bool:
        """Whether `case` makes sense here: only host arrays are shared or read-only, and composite
        calls reduce on the host."""
        host_only = case.memory != "private" or case.layout == "read-only"
        host_only |= case.call in COMPOSITE_DTYPES
        return self.report.device == CPU or not host_only

    def run(self, case: Case) -> Result:
        """Run `case` and add it to the report. After a hang the job ends here, with the report."""
        return self._watched(Result(case.id, case), self._run)

    def _read_on_rank_0(self, known_failures: Path | Sequence[Path] | None) -> list[known.Entry]:
        entries, refusal = [], None
        if self.rank == 0:
            try:
                entries = known.read(known_failures) if known_failures else []
                self._outputs.prepare()
            except (OSError, ValueError) as error:
                refusal = str(error)
        entries, refusal = self._control.broadcast_object((entries, refusal))
        if refusal is not None:
            raise BadRequest(refusal)
        return list(entries)

    def _start(self, result: Result) -> None:
        options, report = self._options, self.report
        ring = self._rings.tested(Case("barrier"))
        report.backend = ring.backend if options.backend == registry.AUTO else options.backend
        self._rings.backend = report.backend  # On a sub-ring, `auto` may stand for another.
        kind = registry.load(report.backend)
        report.device, report.exact_order = kind.device, ring._engine.backends.asked_for.exact_order
        if options.arrays and kind.device == CPU:
            raise BadRequest(f"--arrays is for device backends, and {report.backend} is not one")
        ring.memory(options.arrays)

    def _run(self, result: Result) -> None:
        case, report = result.case, self.report
        assert case is not None
        entry = known.entry_for(case.id, report.known)
        if entry is not None and entry.skip:
            result.status, result.reason = "skipped", entry.reason
            return
        reference = self._rings.reference(case)
        offers = self._step(lambda: self._support(case))
        if refusals := [reason for path, reason in offers if path is None]:
            result.status, result.reason = "unsupported", refusals[0]
            return
        result.path, result.reason = max(offers, key=lambda each: _PATHS_BEST_FIRST.index(each[0]))
        setting = Setting(case, reference.size, self._options.seed)
        judge = Judge(setting, reference, serially=report.backend == "reference")
        result.faults = self._judge(judge, case)
        if self._options.require_native and result.path != "native":
            result.faults.append(Fault(f"it ran {result.path}, not native: {result.reason}"))
        if result.faults and entry is not None:
            result.status, result.reason = "known-failure", entry.reason
        elif result.faults:
            result.status = "failed"

    def _support(self, case: Case) -> tuple[str | None, str]:
        """The path on which the backend would run `case`, or None, and its reason."""
        try:
            ring = self._rings.tested(case)
            memory, dtype = ring.memory(self._options.arrays), DTYPES[case.dtype]
            buffer = memory.from_host(np.zeros(dtype.itemsize, np.uint8))
            # With the case's shape, as the path may depend on the size.
            sample = memory.view(buffer, case.shape, dtype, 0, (0,) * len(case.shape))
            # The steps of a composite call go where messages go.
            call = "send" if case.call in COMPOSITE_DTYPES else case.call
            choice = ring.explain(call, sample, op=case.op)
        except UnavailableError as error:
            reason = str(error).removesuffix(" (and fallback=False)")
            return None, reason.partition(": ")[2] if " cannot run " in reason else reason
        if self.report.device == CPU and choice.backend != self.report.backend:
            return None, "mpicoll itself carries the messages and composite calls of a host plug-in"
        return choice.path, choice.reason

    def _judge(self, judge: Judge, case: Case) -> list[Fault]:
        def attempt() -> tuple[list[Fault], int | None]:
            ring = self._rings.tested(case)
            memory, exact_order = ring.memory(self._options.arrays), bool(self.report.exact_order)
            return judge.try_backend(ring, memory, exact_order), judge.digest()

        faults, digests = zip(*self._step(attempt), strict=True)
        size = len(digests)
        colors = [rings.place(case.ring, rank, size)[0] for rank in range(size)]
        if not any(faults) and len({*zip(colors, digests, strict=True)}) > len({*colors}):
            faults = tuple(self._control.allgather_object(judge.compare_ranks()))
        return [replace(fault, rank=rank) for rank, own in enumerate(faults) for fault in own]

    def _step(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result of `work`. If it raises on any, all leave the backend's rings."""
        value, raised = None, None
        try:
            value = work()
        except (Exception, SystemExit) as error:
            raised = _Raised.of(error, self.rank)
            if raised.timed_out:
                self._control.timeout = GRACE
            else:
                self._rings.abandon_tested()
        try:
            everyone = self._control.allgather_object((value, raised))
        except MpicollError as error:
            raise _StepFailed([raised or _Raised.of(error, self.rank)], fatal=True) from None
        if errors := [each for _, each in everyone if each is not None]:
            fatal = any(each.timed_out for each in errors)
            if not fatal:
                self._rings.abandon_tested()
            raise _StepFailed([each for each in errors if not each.is_echo] or errors, fatal)
        return [value for value, _ in everyone]

    def _watched(self, result: Result, work: Callable[[Result], Any]) -> Result:
        """Have `work` fill in `result`, so that it is reported whatever the backend does."""
        began, failure = time.monotonic(), None
        if self._witness:
            self._witness.begin(result)
        # This timer needs no GIL. It ends the job if no rank is left that could report a hang.
        limit = self._options.timeout + 3 * GRACE
        faulthandler.dump_traceback_later(limit, exit=True, file=self._stderr)
        try:
            work(result)
        except _StepFailed as failed:
            failure = failed
        except (PeerError, CollectiveTimeoutError) as error:
            failure = _StepFailed([_Raised.of(error, self.rank)], fatal=True)
        finally:
            faulthandler.cancel_dump_traceback_later()
        result.seconds = time.monotonic() - began
        if failure is not None:
            result.status, result.faults = "failed", [each.fault for each in failure.errors]
        worth_keeping = result.case is not None or failure is not None
        self.report.results += [result] * worth_keeping
        if failure is not None and failure.fatal:
            self._end_job(result, hung=any(each.timed_out for each in failure.errors))
        if self._witness:
            self._witness.end(result if worth_keeping else None)
        return result

    def _end_job(self, result: Result, hung: bool) -> NoReturn:
        self.report.stopped = HUNG if hung else CRASHED
        if self._witness:
            self._witness.conclude(self.report)
        else:
            # Rank 0 ends the job first, unless it is the one that is stuck.
            time.sleep(2 * GRACE)
            os.write(self._stderr, f"\nmpicoll: {result.name}: {result.faults[0]}\n".encode())
        lifecycle.abort(1)

    def _release(self) -> None:
        if self._witness:
            self._witness.dismiss()
        self._rings.close()
        os.close(self._stderr)
