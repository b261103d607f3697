"""The compiled casts of the half types give NumPy's values."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mpicoll.dtypes import HALVES
from mpicoll.ops.arithmetic import round_into, widened


def assert_same(result, expected):
    assert result.dtype == expected.dtype
    assert_array_equal(result.astype(np.float32), expected.astype(np.float32))
    assert_array_equal(np.signbit(result), np.signbit(expected))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_value_widens_and_every_tie_rounds_to_even(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        assert_same(exact := widened(every), every.astype(np.float32))
        ties = np.append(exact[:-1] / 2 + exact[1:] / 2, np.float32([65520, 1e-45, 3.4e38]))
        x = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
        round_into(out := np.empty(x.shape, dtype), x)
        assert_same(out, x.astype(dtype))
