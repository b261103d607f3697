import pytest

from mpicoll.kernels.native.geometry import MOST_RANKS, lay_out
from mpicoll.settings import Settings


@pytest.mark.parametrize("chunk_bytes", [None, 64, 1000])
def test_no_rank_count_takes_more_than_16_mib_a_rank(chunk_bytes):
    chunk = Settings(chunk_bytes=chunk_bytes).chunk
    largest = max(lay_out(size, chunk).rank_bytes for size in range(1, MOST_RANKS + 1))
    assert 0 < largest <= 16 << 20
