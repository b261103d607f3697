"""The default process group, for the tests of mpicoll.torch."""

from datetime import timedelta

import pytest


@pytest.fixture(scope="module", autouse=True)
def default_group(world):
    import torch

    import mpicoll.torch  # noqa: F401

    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "mpicoll", init_method="mpicoll://", timeout=timedelta(seconds=100)
    )
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()
