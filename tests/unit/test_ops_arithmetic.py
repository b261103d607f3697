"""The compiled float16 casts give NumPy's bits."""

import numpy as np
from numpy.testing import assert_array_equal

from mpicoll.ops.arithmetic import round_into, widened

EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


def assert_same(result, expected):
    assert_array_equal(result, expected, strict=True)
    assert_array_equal(np.signbit(result), np.signbit(expected))


def test_widening_every_value():
    assert_same(widened(EVERY_HALF), EVERY_HALF.astype(np.float32))


def test_rounding_around_every_tie():
    with np.errstate(all="ignore"):
        exact = EVERY_HALF.astype(np.float32)
        ties = np.append((exact[:-1] + exact[1:]) / 2, np.float32([65520, -65520, 1e-45, 3e38]))
        x = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
        round_into(out := np.empty(x.shape, np.float16), x)
        assert_same(out, x.astype(np.float16))
