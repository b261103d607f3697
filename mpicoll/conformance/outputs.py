"""Where a report goes, and its forms for programs: JSON and JUnit XML."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree

import click

from .._version import __version__
from . import known, text
from .results import Report, Result

SCHEMA_VERSION = 1
"""Of every JSON report, the other commands' included."""
_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


@dataclass(frozen=True)
class Outputs:
    """What rank 0 prints and writes when the run ends, however it ends."""

    printed: Literal["text", "json", "cut-short"] = "text"
    """With "cut-short", only the failure that ended the job, for a run that pytest reports."""
    json_file: Path | None = None
    junit_file: Path | None = None
    unmatched: tuple[str, ...] = ()
    """The filters that selected no case."""

    def prepare(self) -> None:
        """Raise OSError now if a file cannot be written later."""
        for path in filter(None, [self.json_file, self.junit_file]):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("a").close()

    def publish(self, report: Report) -> None:
        """Write the files first: the job may be about to end."""
        unmatched = [
            *self.unmatched,
            *map("known failure {}".format, known.unmatched(report.known)),
        ]
        if self.json_file is not None:
            self.json_file.write_text(as_json(report, unmatched) + "\n", encoding="utf-8")
        if self.junit_file is not None:
            self.junit_file.write_bytes(as_junit(report))
        if self.printed != "cut-short":
            click.echo((as_json if self.printed == "json" else text.describe)(report, unmatched))
        elif report.stopped:
            last = report.results[-1]
            click.echo(f"\nFAILED {last.name}\n{text.failure(report, last, '  ')}", err=True)


def as_json(report: Report, unmatched: Sequence[str] = ()) -> str:
    """The report as JSON."""
    document = {
        "schema_version": SCHEMA_VERSION,
        "mpicoll": __version__,
        **asdict(report.options),
        **{name: getattr(report, name) for name in ("backend", "device", "exact_order")},
        **{name: getattr(report, name) for name in ("ranks", "mpi", "ok", "stopped")},
        "counts": {**report.counts, "not-run": report.not_run},
        "outdated_known_failures": report.outdated(),
        "unmatched": unmatched,
        "cases": [_record(report, result) for result in report.results],
    }
    return json.dumps(document, indent=2)


def _record(report: Report, result: Result) -> dict[str, Any]:
    case = result.case
    record = {
        "id": result.name,
        "call": case and case.call,
        "dtype": case.dtype if case and case.call != "barrier" else None,
        "op": case.op if case and case.collective.reduces else None,
        **{name: getattr(result, name) for name in ("status", "path", "reason")},
        "seconds": round(result.seconds, 4),
    }
    if result.faults:
        record |= {"faults": [*map(asdict, result.faults)], "repeat": report.command(result)}
    return record


def as_junit(report: Report) -> bytes:
    """The report as JUnit XML. What neither passed nor failed counts as skipped."""
    root = ElementTree.Element("testsuites")
    name = f"mpicoll.conformance.{report.backend}"
    suite = _add(root, "testsuite", name=name)
    for result in report.results:
        group = f"{name}.{result.case.call}" if result.case else name
        case = _add(suite, "testcase", classname=group, name=result.name)
        case.set("time", f"{result.seconds:.4f}")
        if result.path is not None:
            _add(_add(case, "properties"), "property", name="path", value=result.path)
        if result.status == "failed":
            details = [text.failure(report, result), result.faults[0].traceback]
            _add(case, "failure", "\n".join(filter(None, details)), message=str(result.faults[0]))
        elif result.status != "passed":
            _add(case, "skipped", message=f"{result.status}: {result.reason}")
    if report.nothing_ran:
        case = _add(suite, "testcase", classname=name, name="something ran")
        _add(case, "failure", message="nothing ran")
    totals = {"tests": "testcase", "failures": "*/failure", "skipped": "*/skipped"}
    suite.attrib |= {key: str(len(suite.findall(path))) for key, path in totals.items()}
    suite.attrib |= {"errors": "0", "time": f"{sum(each.seconds for each in report.results):.3f}"}
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _add(
    parent: ElementTree.Element, tag: str, content: str = "", **attributes: str
) -> ElementTree.Element:
    cleaned = {key: _NOT_IN_XML.sub("\ufffd", value) for key, value in attributes.items()}
    element = ElementTree.SubElement(parent, tag, cleaned)
    element.text = _NOT_IN_XML.sub("\ufffd", content) or None
    return element
