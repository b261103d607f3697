"""`--profile`, at the end: rank 0 collects the ranks' records, and reports them."""

import functools
import json
import os
import socket
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ... import lifecycle, runtime
from ..commandline import SCHEMA_VERSION, format_size, format_table
from .recording import SAMPLE_FIELDS, Recorder

Record = tuple[str, dict[tuple[str, str | None], list[int]], Any]
"""A rank's host, and its recorder's rows and samples."""


class Profile:
    def __init__(self, as_text: bool, json_path: str | None) -> None:
        self._as_text, self._json_path = as_text, json_path
        self._recorder, self._owner, self._is_done = Recorder(), os.getpid(), False
        self._recorder.watch_rings()
        self._watch_finalize = functools.cache(self._set_attribute)
        lifecycle.install = self._after_watching(lifecycle.install)

    def watch_mpi4py(self, MPI: Any) -> None:
        self._recorder.watch_mpi4py()
        MPI.Finalize = self._after_watching(MPI.Finalize)

    def report(self) -> None:
        """Collective. The rings must have been left, so that no rank waits for this one there."""
        if self._is_done or self._owner != os.getpid() or lifecycle.is_aborting():
            return
        self._is_done = True
        records = [(socket.gethostname(), self._recorder.rows, self._recorder.samples)]
        if MPI := runtime.running_mpi():
            from ...mpi.calls import ON_OBJECTS

            records = ON_OBJECTS["gather"].on_mpi(MPI.COMM_WORLD, records[0])
        elif os.getenv("RANK", "0") != "0":
            return
        if records:
            summary = summarize(records)
            if self._as_text:
                sys.stdout.flush()
                print(format_report(summary), file=sys.stderr, flush=True)
            if self._json_path:
                Path(self._json_path).write_text(json.dumps(summary, indent=2) + "\n")

    def _set_attribute(self) -> None:
        # MPI_Finalize deletes the oldest attribute last, and so after the rings have been left.
        MPI = runtime.running_mpi()
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: self.report()), True)

    def _after_watching(self, function: Any) -> Any:
        @functools.wraps(function)
        def watching() -> None:
            if runtime.running_mpi():
                self._watch_finalize()
            function()

        return watching


def summarize(records: list[Record]) -> dict[str, Any]:
    """The profile's JSON form. Bytes and times are means over the ranks that made the call."""
    keys = list(dict.fromkeys(key for _, rows, _ in records for key in rows))
    shares, late_ranks = _find_waiting(records, keys)
    taken: list[dict[str, Any]] = []
    left: list[dict[str, Any]] = []
    for number, (name, reason) in enumerate(keys):
        found = np.array([rows[name, reason] for _, rows, _ in records if (name, reason) in rows])
        seconds = float(found[:, 3].mean()) / 1e9
        row: dict[str, Any] = {"call": name, "ranks": len(found), "count": int(found[:, 1].max())}
        if reason is not None:
            left.append(row | {"seconds": seconds, "reason": reason})
            continue
        row |= {"bytes": round(found[:, 2].mean()), "seconds": seconds}
        waiting = seconds * shares[number] if number in shares else None
        taken.append(row | {"waiting_seconds": waiting, "late_rank": late_ranks.get(number)})
    for rows in (taken, left):
        rows.sort(key=lambda row: row["seconds"], reverse=True)
    return {
        "schema_version": SCHEMA_VERSION,
        "ranks": len(records),
        "calls": taken,
        "left_to_mpi": left,
    }


def _find_waiting(
    records: list[Record], keys: list[tuple[str, str | None]]
) -> tuple[dict[int, float], dict[int, int]]:
    """By row: the share of its time before the last rank came, and who kept others longest."""
    tables = []
    for rank, (_, rows, samples) in enumerate(records):
        table = np.array(samples, np.int64).reshape(-1, len(SAMPLE_FIELDS))
        table[:, 1] = np.array([keys.index(key) for key in rows], np.int64)[table[:, 1]]
        tables.append(np.column_stack([table, np.full(len(table), rank)]))
    identity, row, ranks, began, took, rank_of = np.concatenate(tables).T
    if len({host for host, *_ in records}) > 1:
        began = -took  # Clocks differ between hosts, but the ranks leave a call at about one time.
    _, call, present = np.unique(identity, return_inverse=True, return_counts=True)
    last = np.empty(len(present), np.int64)
    order = np.argsort(began)
    last[call[order]] = order
    is_whole = present[call] == ranks
    waited = np.minimum(began[last][call] - began, took) * is_whole
    shares, late_ranks = {}, {}
    for number in np.unique(row[is_whole]).tolist():
        chosen = is_whole & (row == number)
        shares[number] = float(waited[chosen].sum() / max(took[chosen].sum(), 1))
        if shares[number]:
            caused = np.bincount(rank_of[last][call][chosen], waited[chosen])
            late_ranks[number] = int(caused.argmax())
    return shares, late_ranks


def format_report(summary: dict[str, Any]) -> str:
    ranks = summary["ranks"]
    table: list[list[Any]] = [["call", "count", "bytes", "time", "waiting", "late most"]]
    for row in summary["calls"]:
        late = "-" if row["late_rank"] is None else f"rank {row['late_rank']}"
        size = format_size(row["bytes"]) if row["bytes"] else "-"
        times = map(_format_time, (row["seconds"], row["waiting_seconds"]))
        table.append([row["call"], row["count"], size, *times, late])
    text = f"mpicoll profile of {ranks} rank{'s' * (ranks > 1)}\n{format_table(table)}"
    if left := summary["left_to_mpi"]:
        table = [["left to MPI", "count", "time", "because"]]
        table += [[r["call"], r["count"], _format_time(r["seconds"]), r["reason"]] for r in left]
        text += f"\n\n{format_table(table)}"
    return text


def _format_time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"
