"""Bad arguments and ranks that disagree: clear errors, `out` untouched, the ring still working."""

import numpy as np
import pytest

import mpicoll
from tests.ranks.checks import REPEATS


def still_works(comm):
    assert comm.allgather(comm.rank).tolist() == list(range(comm.size))


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


BAD = {
    "list": (TypeError, "allreduce_many.*_object", lambda c: c.allreduce([1, 2])),
    "text": (TypeError, "got str", lambda c: c.allgather("text")),
    "None": (TypeError, "x is None", lambda c: c.allreduce(None)),
    "None on the root": (TypeError, "on the root", lambda c: c.broadcast(None, root=c.rank)),
    "objects": (TypeError, "broadcast_object", lambda c: c.broadcast(np.array([None]))),
    "op": (ValueError, "unknown op 'mean'.*avg", lambda c: c.allreduce(ones(2), "mean")),
    "op type": (TypeError, "op must be a string", lambda c: c.allreduce(ones(2), [max])),
    "avg": (TypeError, "avg.*int32", lambda c: c.allreduce(ones(2, dtype="i4"), "avg")),
    "root": (ValueError, "root -1 is not a rank", lambda c: c.reduce(ones(2), root=-1)),
    "root type": (TypeError, "root must be an integer", lambda c: c.reduce(ones(2), root=0.0)),
    "axis": (ValueError, "axis 1 is out of range", lambda c: c.allgather(ones(2), axis=1)),
    "0-d split": (ValueError, "cannot be split", lambda c: c.alltoall(ones())),
    "out shape": (ValueError, r"\(3,\).*\(2,\)", lambda c: c.allreduce(ones(2), out=ones(3))),
    "out dtype": (TypeError, "float64.*float32", lambda c: c.allreduce(ones(2), out=np.ones(2))),
    "out scalar": (TypeError, "immutable float", lambda c: c.allreduce(1.0, out=1.0)),
    "counts sum": (ValueError, "add up to", lambda c: c.alltoallv(ones(99), [1] * c.size)),
    "counts length": (ValueError, "one for each rank", lambda c: c.alltoallv(ones(9), [1] * 9)),
    "negative count": (ValueError, "non-negative", lambda c: c.scatterv(ones(0), [-1] * c.size)),
    "count type": (TypeError, "integer", lambda c: c.alltoallv(ones(c.size), [1.0] * c.size)),
    "no counts": (TypeError, "sequence", lambda c: c.alltoallv(ones(c.size), 1)),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_argument(comm, case):
    kind, text, call = BAD[case]
    for _ in REPEATS:  # Calls that the bad ones resemble.
        comm.reduce(ones(2), root=0)
        comm.alltoallv(ones(comm.size), [1] * comm.size)
    with pytest.raises(kind, match=text):
        call(comm)
    if comm.rank == comm.size - 1:
        with pytest.raises(kind, match=text):
            call(comm)
    else:
        out = np.zeros(2, "f4")
        culprit = f"rank {comm.size - 1} on {comm.hosts[-1]} passed bad arguments"
        with pytest.raises(mpicoll.PeerError, match=f"{culprit}.*{kind.__name__}.*{text}"):
            comm.allreduce(ones(2), out=out)
        assert not out.any()
    still_works(comm)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("name", ["scatter", "reduce_scatter", "alltoall"])
def test_a_length_that_the_ranks_do_not_divide(comm, name):
    with pytest.raises(ValueError, match=f"not divisible by {comm.size} ranks"):
        getattr(comm, name)(ones(comm.size + 1))


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("name", ["broadcast", "allgatherv"])
def test_an_out_that_only_the_other_ranks_show_to_be_wrong(comm, name):
    length = 2 if name == "broadcast" else 2 * comm.size
    x = None if name == "broadcast" and comm.rank else ones(2)
    out = np.zeros(length + (comm.rank == 1), "f4")
    with pytest.raises(ValueError if comm.rank == 1 else mpicoll.PeerError, match="out has shape"):
        getattr(comm, name)(x, out=out)
    assert not out.any()
    still_works(comm)


def summing(*shape, dtype="f4", op="sum"):
    return lambda c, zeros: c.allreduce(ones(*shape, dtype=dtype), op, out=zeros(shape, dtype))


def moving(name, *shape, dtype="f4", **options):
    return lambda c, zeros: getattr(c, name)(ones(*shape, dtype=dtype), **options)


MISMATCHES = {
    "length": (summing(8), summing(9), "(8,)", "(9,)"),
    "empty": (summing(8), summing(0), "(8,)", "(0,)"),
    "small and large": (summing(8), summing(1 << 19), "(8,)", "(524288,)"),
    "both large": (summing(1 << 19), summing(2, 1 << 18), "(524288,)", "(2, 262144)"),
    "shape": (summing(2, 3), summing(3, 2), "(2, 3)", "(3, 2)"),
    "dtype": (summing(8), summing(8, dtype="i4"), "float32", "int32"),
    "width": (summing(8), summing(4, dtype="i8"), "float32", "int64"),
    "half": (summing(8, dtype="f2"), summing(8, dtype="bfloat16"), "(float16", "bfloat16"),
    "op": (summing(8), summing(8, op="max"), "'sum'", "'max'"),
    "collective": (summing(8), moving("allgather", 8), "allreduce", "allgather"),
    "barrier": (summing(8), lambda c, zeros: c.barrier(), "allreduce", "barrier"),
    "object": (summing(8), lambda c, zeros: c.allgather_object(1), "allgather_object"),
    "dup": (summing(8), lambda c, zeros: c.dup(), "allreduce", "dup"),
    "root": (moving("broadcast", 8), moving("broadcast", 8, root=1), "root=0", "root=1"),
    "axis": (moving("gather", 2, 2), moving("gather", 2, 2, axis=1), "axis=0", "axis=1"),
    "row": (moving("allgatherv", 2, 3), moving("allgatherv", 3, 2), "(2, 3)", "(3, 2)"),
    "unit": (*(moving("gather", 2, dtype=d) for d in ("M8[s]", "M8[ms]")), "[s]", "[ms]"),
    "fields": (*(moving("gather", 2, dtype=d) for d in ("i4,f4", "f4,i4")), "int32 at 4"),
}


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("case", MISMATCHES)
def test_a_mismatch(comm, case):
    usual, odd, *shown = MISMATCHES[case]
    outs = []

    def zeros(shape, dtype):
        outs.append(np.zeros(shape, dtype))
        return outs[-1]

    for odd_rank in (0, comm.size - 1):
        with pytest.raises(mpicoll.MismatchError) as caught:
            (odd if comm.rank == odd_rank else usual)(comm, zeros)
        for text in (*shown, f"rank {odd_rank} on {comm.hosts[odd_rank]}"):
            assert text in str(caught.value)
        assert not any(out.any() for out in outs)
        for _ in REPEATS:  # The second time, the usual call has been learnt.
            usual(comm, np.zeros)
    still_works(comm)
