"""A vendor's list of the cases that are known to fail, or that must not be run."""

import fnmatch
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from .catalogue import catalogue, matches
from .spellings import canonical_pattern


class Entry(NamedTuple):
    """A line of the file: `[skip] PATTERN  # reason`."""

    pattern: str
    skip: bool
    reason: str


def read(path: Path | Sequence[Path]) -> list[Entry]:
    """The entries of known-failures files. Raises ValueError, naming the line, or OSError."""
    if not isinstance(path, Path):
        return [entry for each in path for entry in read(each)]
    entries = []
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8")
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
        reason = reason.strip() or f"{path.name}:{number}"
        entries.append(Entry(canonical_pattern(words[-1]), len(words) == 2, reason))
    return entries


def entry_for(case_id: str, entries: Iterable[Entry]) -> Entry | None:
    """The entry that covers a case. One that skips it goes first."""
    covering = [entry for entry in entries if matches(case_id, [entry.pattern])]
    return max(covering, key=lambda entry: entry.skip, default=None)


def unmatched(entries: Iterable[Entry]) -> list[str]:
    """The patterns that match no case of any run, as a misspelt one does."""
    patterns = [entry.pattern for entry in entries]
    for full in (False, True):
        ids = [case.id for case in catalogue(full)] if patterns else []
        patterns = [pattern for pattern in patterns if not fnmatch.filter(ids, pattern)]
    return patterns
