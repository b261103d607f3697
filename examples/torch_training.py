"""Train a small transformer with DDP or FSDP2, and compare the weights with one process's.

    mpirun -n 2 python examples/torch_training.py ddp
    mpirun -n 2 python examples/torch_training.py fsdp2

Only the two marked lines are particular to mpicoll.
"""

import argparse
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import mpicoll.torch  # noqa: F401  (1) registers the backend

TOKENS, WIDTH, LENGTH = 16, 32, 8
STEPS, SEQUENCES_A_RANK, TOLERANCE = 20, 4, 1e-9


def make_model():
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, 64, 0.0, batch_first=True) for _ in range(2)]
    head = [nn.Linear(WIDTH, TOKENS), nn.LogSoftmax(-1)]
    # In float64, the order in which gradients are added up hardly shows.
    return nn.Sequential(nn.Embedding(TOKENS, WIDTH), *layers, *head).double()


def with_ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def with_fsdp2(model):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model[1:3]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model, rows):
    """Learn each token's successor, from `rows` of each batch. Returns the losses and weights."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    random, losses = torch.Generator().manual_seed(1), []
    batch_shape = (SEQUENCES_A_RANK * dist.get_world_size(), LENGTH)
    for _ in range(STEPS):
        tokens = torch.randint(TOKENS, batch_shape, generator=random)[rows]
        loss = nn.functional.nll_loss(model(tokens).mT, (tokens + 1) % TOKENS)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return torch.stack(losses), torch.cat([p.detach().flatten() for p in whole])


def main():
    wrappers = {"ddp": with_ddp, "fsdp2": with_fsdp2}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("method", choices=wrappers, nargs="?", default="ddp")
    method = parser.parse_args().method

    dist.init_process_group("mpicoll", init_method="mpicoll://")  # (2) needs no address or port
    rank, size = dist.get_rank(), dist.get_world_size()
    losses, weights = train(wrappers[method](make_model()), slice(rank, None, size))
    dist.all_reduce(losses, dist.ReduceOp.AVG)

    _, alone = train(make_model(), slice(None))
    difference = (weights - alone).abs().max().item()
    if rank == 0:
        print(f"{method} on {size} rank(s): loss {losses[0]:.3f} -> {losses[-1]:.3f}")
        print(f"largest difference from one process's weights: {difference:.1e}")
    dist.destroy_process_group()
    return 0 if difference < TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
