"""What is particular to shm: its methods for large calls, its fast path and its mappings."""

import gc
import sys
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from mpicoll.conformance.inputs import values
from mpicoll.kernels.native import regions
from mpicoll.kernels.native.records import METHODS, PULLED, STAGED, STREAMED, TRAFFIC, Pathway
from tests.ranks.checks import (
    REDUCING,
    REPEATS,
    WITH_ARRAYS,
    assert_same,
    check,
    everyone,
    expected,
)

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.usefixtures("one_host")]


@pytest.fixture
def shm(world):
    with world.dup(backend="shm") as ring:
        yield ring


@pytest.fixture
def shrunk(world, monkeypatch):
    monkeypatch.setenv("MPICOLL_CHUNK_BYTES", "256")
    with world.dup(backend="shm") as ring:
        yield ring


def timed_methods(ring):
    timings = ring._engine.channel._planner._timings.values()
    return {method for each in timings for method in range(METHODS) if each[method]}


def python_calls(action):
    """The names of the Python functions that `action` enters, but for waiting."""
    names = Counter()

    def note(frame, event, _):
        # A wait that outlasts compiled code's patience calls back into Python.
        callers = []
        while frame is not None and frame.f_code is not action.__code__:
            callers.append(frame.f_code.co_name)
            frame = frame.f_back
        if event == "call" and callers and not {"linger", "_begin_wait"} & set(callers):
            names[callers[0]] += 1

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return names


def mappings():
    return Path("/proc/self/maps").read_text().count("memfd:mpicoll")


@pytest.mark.parametrize("call", WITH_ARRAYS)
@pytest.mark.parametrize("streams", [0, 1, None])
def test_data_arrives_through_the_cache_and_past_it(shm, call, streams):
    host = shm._engine.channel._segment.host
    ways = (Pathway * (len(TRAFFIC) * shm.size)).from_address(host.pathways)
    for way in ways if streams is not None else ():  # Otherwise the first copies are trials.
        way.streams, way.countdown = streams, 1 << 40
    host.can_pull = 0
    for length in (4099, 70_001):
        check(shm, call, dtype="uint8", shape=(length,), out="given", root=1)
        x = values((length + 1,), "u1", shm.rank)[1:]
        got = shm.sendrecv(x, (shm.rank + 1) % shm.size, before := (shm.rank - 1) % shm.size)
        assert_same(got, values((length + 1,), "u1", before)[1:])
    assert any(way.countdown % (1 << 40) or way.doubts for way in ways)


@pytest.mark.parametrize("lead", [0, 1, 16, 31, 32])
def test_arrays_that_lie_alike_in_their_pages(shm, lead):
    length, room = 5003, np.zeros((1 + shm.size) * 8192, "u1")
    x, start = room[:length], 8192 + (lead - shm.rank * length) % 4096
    x[:] = values((length,), "u1", shm.rank)
    shm.allgather(x, out=room[start : start + shm.size * length])
    wanted = [x, np.zeros(start - length, "u1")]
    wanted += [values((length,), "u1", rank) for rank in range(shm.size)]
    assert_same(room[: start + shm.size * length], np.concatenate(wanted))
    assert not room[start + shm.size * length :].any()


@pytest.mark.parametrize("call", WITH_ARRAYS)
def test_every_method_of_a_large_call_gives_the_same_bits(shrunk, call):
    for out in ("given", "in-place", "new"):
        check(shrunk, call, dtype="float16", shape=(3001,), out=out, root=1)
    moves = call not in REDUCING
    assert timed_methods(shrunk) >= {STAGED} | ({STREAMED, PULLED} if moves else set())


def test_a_repeated_call_runs_no_python_below_the_method(shm):
    x, out = np.arange(5.0) + shm.rank, np.empty(5)

    def action():
        shm.allreduce(x, out=out)
        shm.allgather(x[::2])
        shm.barrier()

    for _ in REPEATS:
        action()
    assert python_calls(action) == {"allreduce": 1, "allgather": 1, "barrier": 1}
    assert_same(out, expected(shm, "allreduce", [np.arange(5.0) + r for r in range(shm.size)]))


def test_a_long_call_lets_other_threads_run(shm):
    x, inside, seen = np.ones(4 << 20, np.float32), shm._engine.channel._segment.host, []
    stop = threading.Event()

    def watch():
        while not stop.wait(0.0002):
            seen.append(inside.busy)

    watcher = threading.Thread(target=watch)
    watcher.start()
    # Every rank goes on until each watcher has had the GIL during a call.
    for _ in range(200):
        shm.allreduce(x, "max", out=x)
        if shm.allreduce(any(seen), "min"):
            break
    stop.set()
    watcher.join()
    assert any(seen)


def test_arrays_from_empty_are_read_where_they_lie(shm):
    x = shm.empty(50_000, np.float32)
    for seed in REPEATS:
        inputs = everyone(shm, x.shape, seed=seed)
        x[...] = inputs[shm.rank]
        assert_same(shm.allreduce(x, out=x), expected(shm, "allreduce", inputs))
    assert timed_methods(shm) == set()


def test_mappings_go_with_their_ring_and_their_last_view(world):
    gc.collect()
    before, listed = mappings(), len(regions._live)
    with world.dup(backend="shm") as ring:
        view = ring.empty(100_000)[5:]
        assert mappings() == before + 2
    assert (mappings(), len(regions._live)) == (before + 1, listed + 1)
    del view
    assert (mappings(), len(regions._live)) == (before, listed)


def test_more_layouts_than_a_pipe_remembers(shm):
    right, left = (shm.rank + 1) % shm.size, (shm.rank - 1) % shm.size
    for length in [*range(150), *range(150)]:
        found = shm.sendrecv(np.arange(length) + shm.rank, right, left)
        assert_same(found, np.arange(length) + left)


def test_a_layout_longer_than_the_pipe(shrunk):
    right, left = (shrunk.rank + 1) % shrunk.size, (shrunk.rank - 1) % shrunk.size
    dtype = np.dtype([(f"field_{i}", "i2") for i in range(300)])
    for round in REPEATS:
        x, theirs = (np.arange(r + round, r + round + 600, dtype="i2") for r in (shrunk.rank, left))
        assert_same(shrunk.sendrecv(x.view(dtype), right, left), theirs.view(dtype))


def test_equal_arguments_and_new_lengths_cost_what_a_literal_does(shm):
    def action():
        lengths.append(length := 2 * (520 + len(lengths)))
        x = values[: length * shm.size]
        shm.allreduce(x, "SUM".lower())
        shm.reduce(x.view(np.dtype("f4").newbyteorder("=")), root=np.argmax([0, 1]))
        shm.broadcast(x if shm.rank == 0 else None)
        shm.scan(x)
        shm.alltoallv(x, np.full(shm.size, length))
        shm.allgather(np.zeros(length, [("a", "i4")]))

    values, lengths = np.arange(20_000, dtype="f4"), []
    for _ in REPEATS:
        action()
    calls = python_calls(action)
    for name in ("argmax", "_wrapfunc", "_wrapit", "_argmax_dispatcher", "full", "copyto"):
        del calls[name]
    methods = ["allreduce", "reduce", "broadcast", "scan", "alltoallv", "allgather"]
    # Each result of records gets a dtype of its own.
    assert calls == dict.fromkeys([*methods, "decode"], 1)
