"""infer_shape and gradient_of, without MPI."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from mpicoll import ops
from tests.operator_cases import CASES

SOFTMAX = "c_softmax_with_cross_entropy"
UNOPENED = {"ring_id": 12345}


@pytest.mark.parametrize(
    ("name", "shapes", "attrs", "expected"),
    [
        ("c_allreduce_max", [[2, -1]], {}, (2, -1)),
        ("c_allreduce", [()], {"reduce_type": 3}, ()),
        ("c_reduce_sum", [(None, 3)], {"root_id": 1}, (-1, 3)),
        ("c_allgather", [(2, 3)], {"nranks": 4}, (8, 3)),
        ("c_allgather", [(-1, 3)], {"nranks": 4}, (-1, 3)),
        ("c_allgather", [()], {"nranks": 4}, (4,)),
        ("c_allgather", [(2, 3)], {"nranks": 1}, (2, 3)),
        ("c_allgather", [(2, 3)], UNOPENED, (-1, 3)),
        ("c_reducescatter", [(8, -1)], {"nranks": 4}, (2, -1)),
        ("c_scatter", [(-1, 3)], {"nranks": 4}, (-1, 3)),
        ("alltoall", [(6, 3)], UNOPENED, (6, 3)),
        ("c_concat", [(2, 3)], {"nranks": 2, "rank": 1}, (2, 6)),
        ("c_split", [(2, 6)], {"nranks": 2}, (2, 3)),
        ("c_split", [(2, -1)], {"nranks": 2}, (2, -1)),
        ("partial_allgather", [(-1, 3)], {"nranks": 2}, (-1, 3)),
        ("send_v2", [(2, 3)], {"peer": 1}, None),
        ("partial_send", [(1 << 20, 1 << 20)], {"num": 4, "id": 3}, None),
        ("recv_v2", [], {"out_shape": [2, 3], "dtype": 5}, (2, 3)),
        ("recv_v2", [(2, 3)], {"dynamic_shape": True}, (-1, -1)),
        ("recv_v2", [None], {"out_shape": []}, ()),
        ("partial_recv", [], {"out_shape": [2, 3], "num": 3}, (2, 3)),
        ("c_embedding", [(10, 4), (-1, 7)], {}, (-1, 7, 4)),
        ("c_embedding", [(10, 4)], {"ids": (5,)}, (5, 4)),
        ("c_embedding_grad", [(10, 4), (5,), (-1, 4)], {}, (10, 4)),
        (SOFTMAX, [(-1, 5, 9)], {}, ((-1, 5, 9), (-1, 5, 1))),
        (SOFTMAX, [(-1, 9), (8, 2)], {}, ((8, 9), (8, 1))),
        (SOFTMAX + "_grad", [(8, 9), (8, 1), (8, 1)], {}, (8, 9)),
        ("global_scatter", [(5, 16)], {}, (-1, 16)),
        ("global_gather", [(-1, 16), (4,), (4,)], {"nranks": 2}, (-1, 16)),
        ("barrier", [(1,)], {}, (1,)),
        ("c_sync_calc_stream", [(2,)], {}, (2,)),
        ("c_wait_comm", [], {}, None),
        ("c_comm_init", [], {"ranks": [0, 1]}, None),
    ],
)
def test_infer_shape(name, shapes, attrs, expected):
    assert ops.infer_shape(name, *shapes, **attrs) == expected


@pytest.mark.parametrize(
    ("name", "shapes", "attrs", "message"),
    [
        ("c_allgater", [(2,)], {}, "unknown operator 'c_allgater'; expected one of c_allgather"),
        ("c_allgather", [(2,)], {"ranks": 2}, "'ranks'; its attributes are ring_id, nranks"),
        ("c_allgather", [(2,), (2,)], {}, "takes x; got 2 shapes"),
        ("c_allgather", [], {}, "the shape of x is needed"),
        ("c_allgather", [2], {}, "must be a sequence of lengths"),
        ("c_allgather", [(-2,)], {}, "got -2"),
        ("c_allgather", [(2,)], {"nranks": 0}, "nranks must be at least 1, got 0"),
        ("c_identity", [(2,)], {"ring_id": -1}, "ring_id must be at least 0, got -1"),
        ("c_allreduce", [(2,)], {"reduce_type": 4}, "unknown reduce_type 4"),
        ("c_scatter", [(5,)], {"nranks": 2}, "not divisible by 2"),
        ("c_scatter", [(4,)], {"nranks": 2, "root": 2}, "root 2"),
        ("c_split", [(4, 5)], {"nranks": 2}, "not divisible by 2"),
        ("c_concat", [(4,)], {"nranks": 2, "rank": 2}, "rank 2"),
        ("alltoall", [(5,)], {"nranks": 2}, "not divisible by 2"),
        ("send_v2", [(4,)], {"peer": -1}, "peer.* -1"),
        ("recv_v2", [], {}, "out_shape is needed"),
        ("partial_send", [(4,)], {"num": 3}, "not divisible by 3"),
        ("partial_recv", [(4,)], {"num": 2, "id": -1}, "id -1"),
        ("c_embedding", [(4,), (2,)], {}, "w must have shape"),
        ("c_embedding", [(4, 2)], {}, "the shape of ids is needed"),
        ("c_embedding_grad", [(4, 2), (3,), (3, 1)], {}, "out_grad has shape"),
        (SOFTMAX, [(8, 9), (7, 1)], {}, "label has shape"),
        (SOFTMAX + "_grad", [(8, 9), (8, 1), (8, 9)], {}, "loss_grad has shape"),
        ("global_scatter", [(5, 2), (3,), (3,)], {"nranks": 2}, "one entry for each expert"),
    ],
)
def test_infer_shape_refuses(name, shapes, attrs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.infer_shape(name, *shapes, **attrs)


def test_gradient_of():
    mutual = [
        ("c_allgather", "c_reducescatter"),
        ("c_concat", "c_split"),
        ("global_scatter", "global_gather"),
        ("c_broadcast", "c_reduce_sum"),
        *((name, name) for name in ["alltoall", "c_allreduce_sum", "c_allreduce_avg"]),
    ]
    expected = dict.fromkeys(ops.OPERATORS) | dict(mutual) | {b: a for a, b in mutual}
    expected |= {"c_identity": "c_allreduce_sum", "mp_allreduce_sum": "c_identity"}
    expected |= {"c_allreduce": "c_allreduce_sum"}
    expected |= {name: f"{name}_grad" for name in ["c_embedding", SOFTMAX]}
    assert {name: ops.gradient_of(name) for name in ops.OPERATORS} == expected
    assert ops.gradient_of("c_allreduce_sum", use_model_parallel=True) == "c_identity"
    assert ops.gradient_of("c_allreduce", reduce_type=2) is None


def test_every_operator_is_exported_documented_and_has_a_case():
    page = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
    for name, operator in ops.OPERATORS.items():
        assert getattr(ops, name) is operator.function and name in ops.__all__
        assert re.search(rf"`{name}[`(]", page), name
        moves_arrays = not re.search("send|recv|c_sync|c_wait|barrier|c_comm_init", name)
        assert any(case.name == name for case in CASES) == moves_arrays


def test_needs_no_mpi_and_no_compiler():
    script = """
import sys, mpicoll
assert mpicoll.ops.infer_shape("c_allgather", (2, 3), nranks=2) == (4, 3)
assert not {"mpi4py.MPI", "numba"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
