"""A vendor's list of the cases that are known to fail, or that must not be run."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from .catalogue import matches


class Entry(NamedTuple):
    """A line of the file: `[skip] PATTERN  # reason`."""

    pattern: str
    skip: bool
    reason: str


def read(path: Path) -> list[Entry]:
    """The entries of a known-failures file. Raises ValueError, naming the line, or OSError."""
    entries = []
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    for number, line in enumerate(text.splitlines(), start=1):
        content, _, reason = line.partition("#")
        words = content.lower().split()
        if not words:
            continue
        if words[:-1] not in ([], ["skip"]) or words == ["skip"]:
            raise ValueError(
                f"{path}, line {number}: expected `PATTERN` or `skip PATTERN`, "
                f"then at most a # comment; got {line.strip()!r}"
            )
        entries.append(Entry(words[-1], len(words) == 2, reason.strip() or f"{path.name}:{number}"))
    return entries


def entry_for(case_id: str, entries: Iterable[Entry]) -> Entry | None:
    """The entry that covers a case. One that skips it goes first."""
    covering = [entry for entry in entries if matches(case_id, [entry.pattern])]
    return max(covering, key=lambda entry: entry.skip, default=None)
