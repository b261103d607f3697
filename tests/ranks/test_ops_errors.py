"""Bad arguments name their value, and leave no rank waiting and the ring working."""

import numpy as np
import pytest

from mpicoll import MismatchError, PeerError, ops
from tests.operator_cases import CASES

BY_NAME = {case.name: case for case in reversed(CASES)}
SOFTMAX = "c_softmax_with_cross_entropy"
ONES = np.ones(60)


def good_arguments(comm, name):
    case = BY_NAME[name]
    inputs = case.inputs(comm.rank, comm.size, "float64")
    return dict(zip(ops.OPERATORS[name].inputs, inputs, strict=True)) | case.attributes(comm)


WRONG_ON_ONE_RANK = [
    *(
        (name, {"nranks": 77}, "nranks is 77, but ring")
        for name in BY_NAME
        if "nranks" in ops.OPERATORS[name].defaults and name not in ("c_split", SOFTMAX + "_grad")
    ),
    *((name, {"rank": 77}, "rank is 77") for name in ["c_concat", "partial_allgather", SOFTMAX]),
    ("c_allreduce", {"reduce_type": 4}, r"unknown reduce_type 4; expected 0 \(sum\), 1 \(prod\)"),
    ("c_allreduce", {"reduce_type": -1}, "unknown reduce_type -1"),
    ("c_allreduce_sum", {"cond": np.ones(2, bool)}, "cond must be one bool"),
    ("c_broadcast", {"root": 77}, "root 77"),
    ("c_reduce_max", {"root_id": -1}, "root -1"),
    ("partial_allgather", {"x": "text"}, "x must be an array"),
    ("partial_allgather", {"out": np.zeros(1)}, r"out has shape \(1,\)"),
    ("global_scatter", {"x": np.ones((77, 4))}, "local_count adds up to .* 77 rows"),
    ("global_gather", {"x": np.ones((77, 4))}, "global_count adds up to .* 77 rows"),
    ("global_scatter", {"x": 1.0}, "x must have rows"),
    ("global_scatter", {"local_count": []}, "local_count must have one entry for each"),
    ("global_scatter", {"global_count": [0] * 60}, r"but global_count \(60,\)"),
    ("global_scatter", {"local_count": ONES}, "local_count must hold integers"),
    ("global_gather", {"local_count": [-2] * 60, "global_count": [0] * 60}, "negative: -2"),
    (SOFTMAX, {"logits": np.ones((2, 3, 4), int)}, "logits must be one of"),
    (SOFTMAX, {"label": np.ones((3, 2, 1), int)}, r"label has shape \(3, 2, 1\)"),
    (SOFTMAX, {"label": np.ones((2, 3, 1))}, "label must hold integers"),
]


@pytest.mark.parametrize("blocking", [True, False])
def test_a_bad_argument_on_one_rank_raises_on_all(comm, blocking):
    culprit = comm.rank == comm.size - 1
    for name, wrong, message in WRONG_ON_ONE_RANK:
        arguments = good_arguments(comm, name) | (wrong if culprit else {})
        if "use_calc_stream" in ops.OPERATORS[name].defaults:
            arguments["use_calc_stream"] = blocking
        with pytest.raises((ValueError, TypeError) if culprit else PeerError, match=message):
            ops.c_sync_calc_stream(getattr(ops, name)(**arguments))
        assert ops.c_allreduce_sum(1, comm.ring_id) == comm.size


def test_a_bad_ring_is_shown(world):
    for name, operator in ops.OPERATORS.items():
        if "ring_id" in operator.defaults and name != "c_comm_init":
            for ring_id, message in [(-3, "at least 0, got -3"), (12345, "unknown ring_id 12345")]:
                with pytest.raises(ValueError, match=f"^{name}: .*{message}"):
                    operator.function(*[ONES] * len(operator.inputs), ring_id=ring_id)


def test_a_local_error_involves_no_peer(world):
    sends, receives = [ops.send_v2, ops.partial_send], [ops.recv_v2, ops.partial_recv]
    bad_peers = [(-1, "peer -1"), (77, "peer 77"), (None, "peer must be an integer")]
    calls = [
        *((send, {"x": ONES, "peer": peer}, text) for send in sends for peer, text in bad_peers),
        *((recv, {"peer": peer}, text) for recv in receives for peer, text in bad_peers),
        (ops.recv_v2, {"dtype": 19}, "dtype 19"),
        (ops.recv_v2, {"out_shape": [2, -2]}, "got -2"),
        (ops.recv_v2, {"out_shape": [2], "out": ONES}, r"out has shape \(60,\)"),
        (ops.partial_send, {"x": ONES, "num": 0}, "num must be at least 1, got 0"),
        (ops.partial_send, {"x": ONES, "num": 7}, "60 elements, which is not divisible by 7"),
        (ops.partial_recv, {"out_shape": [4], "num": 2, "id": 2}, "id 2"),
        (ops.partial_recv, {"out_shape": [-1]}, "out_shape must give every length"),
        (ops.c_split, {"x": ONES, "nranks": 77}, "nranks is 77"),
        (ops.c_split, {"x": ONES, "rank": 77}, "rank is 77"),
        (ops.c_split, {"x": 1.0}, "not divisible"),
        (ops.c_identity, {"x": ONES, "out": np.zeros(60, int)}, "out has dtype int64"),
    ]
    for operator, arguments, message in calls if world.rank == 0 else []:
        with pytest.raises((ValueError, TypeError), match=f"^{operator.__name__}: .*{message}"):
            operator(**arguments)
    assert ops.c_allreduce_sum(1) == world.size


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    "name", ["c_scatter", "c_reducescatter", "alltoall", "c_split", "partial_allgather"]
)
def test_spare_rows_do_not_vanish(world, name):
    with pytest.raises(ValueError, match="not divisible"):
        getattr(ops, name)(np.ones(world.size + 1))


@pytest.mark.mpi(min_size=2)
def test_cond_must_be_the_same_on_all_ranks(comm):
    with pytest.raises(MismatchError, match="false for rank 0 on"):
        ops.c_allreduce_sum(ONES, comm.ring_id, cond=comm.rank > 0)


def test_counts_are_checked_against_the_peers(comm):
    counts = np.ones((2, 2 * comm.size), int)
    counts[1, -1] += comm.rank == 0
    message = f"global_count\\[{2 * comm.size - 1}\\] is 2, but rank {comm.size - 1} .* has 1 rows"
    with pytest.raises(PeerError if comm.rank else ValueError, match=message):
        ops.global_scatter(np.ones((2 * comm.size, 3)), *counts, ring_id=comm.ring_id)


@pytest.mark.mpi(min_size=2)
def test_a_scatter_does_not_pair_with_a_gather(comm):
    operator, counts = ops.global_gather if comm.rank else ops.global_scatter, [1] * comm.size
    with pytest.raises(MismatchError, match=r"called global_\w+ instead"):
        operator(np.ones((comm.size, 3)), counts, counts, ring_id=comm.ring_id)
