"""DDP, DeviceMesh, DTensor and FSDP2 on the mpicoll backend, against one process."""

import copy
import tempfile

import pytest

import mpicoll
from tests.ranks.torch_groups import default_group  # noqa: F401

torch = pytest.importorskip("torch")
nn, dist = torch.nn, torch.distributed

pytestmark = pytest.mark.ranks(4)


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 7)).double()


def train(model, rank=0, size=1, prepare=lambda batch: batch, method=torch.optim.SGD):
    """Three steps on this rank's part of the batches."""
    optimizer = method(model.parameters(), lr=0.1)
    generator = torch.Generator().manual_seed(1)
    for _ in range(3):
        batch = torch.randn(12, 8, dtype=torch.float64, generator=generator)
        optimizer.zero_grad()
        model(prepare(batch.chunk(size)[rank])).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


@pytest.fixture(scope="module")
def gloo(default_group):  # noqa: F811
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        return dist.new_group(backend="gloo")


def mesh_of(*shape):
    names = ("outer", "inner")[-len(shape) :]
    return dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bucket_cap_mb": 1e-4, "gradient_as_bucket_view": True},
        {"find_unused_parameters": True},
        {"static_graph": True},
    ],
    ids=str,
)
def test_ddp(world, options):
    model = new_model()
    model[0].weight.data += world.rank  # DDP starts from rank 0's.
    trained = train(nn.parallel.DistributedDataParallel(model, **options), world.rank, world.size)
    torch.testing.assert_close(trained, train(new_model()))


def test_ddp_with_sparse_gradients(world):
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(9, 8, sparse=True).double(), new_model())

    def ids(batch):
        return (batch.abs() * 10).long() % 9

    trained = train(nn.parallel.DistributedDataParallel(model()), world.rank, world.size, ids)
    torch.testing.assert_close(trained, train(model(), prepare=ids))


def test_ddp_with_a_hook_that_chains_collectives(world):
    def twice(group, bucket):
        def again(future):
            x = future.value()[0] / world.size**2
            return dist.all_reduce(x, async_op=True).get_future().wait()[0]

        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(again)

    model = nn.parallel.DistributedDataParallel(new_model(), bucket_cap_mb=1e-4)
    model.register_comm_hook(None, twice)
    torch.testing.assert_close(train(model, world.rank, world.size), train(new_model()))


@pytest.mark.parametrize(
    "hook",
    [
        *("builtin ALLREDUCE", "builtin FP16_COMPRESS", "ALLREDUCE", "FP16_COMPRESS", "local"),
        *("bf16_compress", "POWER_SGD"),
    ],
)
def test_ddp_hooks_give_what_they_give_on_gloo(world, gloo, hook):
    from torch.distributed.algorithms import ddp_comm_hooks as hooks
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local

    compress = hooks.default.bf16_compress_hook

    def trained(group):
        model = nn.parallel.DistributedDataParallel(new_model().float(), process_group=group)
        if hook.startswith("builtin"):
            model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook.split()[1]))
        elif hook == "local":
            state = local.PostLocalSGDState(group, group, start_localSGD_iter=1)
            model.register_comm_hook(state, local.post_localSGD_hook)
        elif hook == "bf16_compress":  # DDP refuses it by name where there is no GPU.
            model.register_comm_hook(group, lambda state, bucket: compress(state, bucket))
        elif hook == "POWER_SGD":
            state = hooks.powerSGD.PowerSGDState(group, 1, start_powerSGD_iter=2)
            model.register_comm_hook(state, hooks.powerSGD.powerSGD_hook)
        else:
            hooks.register_ddp_comm_hook(hooks.DDPCommHookType[hook], model, group)
        return train(model, world.rank, world.size, torch.Tensor.float)

    # Gloo rounds a half type after each addition.
    tolerance = 1e-3 if "bf16" in hook else 1e-4 if "FP16" in hook else 1e-6
    torch.testing.assert_close(trained(dist.group.WORLD), trained(gloo), rtol=0, atol=tolerance)


def test_ddp_with_uneven_inputs(world):
    model = nn.parallel.DistributedDataParallel(new_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join():
        for _ in range(1 + world.rank):
            model(torch.full((1, 8), world.rank).double()).sum().backward()
            optimizer.step()
    weight = model.module[0].weight
    torch.testing.assert_close(weight, world.broadcast(weight, root=world.size - 1))


def test_ddp_raises_what_its_allreduce_met(world):
    model = nn.parallel.DistributedDataParallel(new_model())
    loss = model(torch.ones(1, 8).double()).sum()
    with pytest.raises(RuntimeError, match="the ranks made different calls"):
        loss.backward() if world.rank else dist.all_reduce(torch.ones(1))
    dist.barrier()


def test_dtensor_moves_between_all_placements(world):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh, whole = mesh_of(2, world.size // 2), torch.arange(35.0).reshape(5, 7)
    layouts = [
        [Shard(0), Shard(1)],
        [Shard(1), Replicate()],
        [Replicate(), Shard(0)],
        [Shard(0)] * 2,
    ]
    x = distribute_tensor(whole + world.rank, mesh, layouts[0])
    partial = DTensor.from_local(whole * (world.rank + 1), mesh, [Partial(), Partial()])
    for layout in layouts:
        x = x.redistribute(placements=layout)
        assert torch.equal(x.full_tensor(), whole)
        summed = partial.redistribute(placements=layout).full_tensor()
        assert torch.equal(summed, whole * sum(range(world.size + 1)))
    assert torch.equal((x @ x.T).full_tensor(), whole @ whole.T)
    with pytest.raises(TypeError, match=r"pass its \.to_local\(\)"):
        dist.all_reduce(x)


def test_functional_collectives(world, default_group):  # noqa: F811
    from torch.distributed import _functional_collectives as functional

    x = torch.arange(world.size) + 10 * world.rank
    exchanged = functional.all_to_all_single(x, None, None, default_group)
    assert exchanged.tolist() == [10 * peer + world.rank for peer in range(world.size)]
    assert functional.broadcast(x, 1, default_group).tolist() == list(range(10, 10 + world.size))
    total = world.allreduce(x)
    assert torch.equal(
        world.allreduce(functional.all_reduce(x, "sum", default_group), "max"), total
    )


def test_tensor_parallel_layers(world):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(new_model(), mesh_of(world.size), plan)
    torch.testing.assert_close(train(model), train(new_model()))


@pytest.mark.parametrize("kind", ["plain", "hybrid", "own divisor", "bfloat16"])
def test_fsdp2(world, kind):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = mesh_of(2, world.size // 2) if kind == "hybrid" else mesh_of(world.size)
    policy = MixedPrecisionPolicy(torch.bfloat16 if kind == "bfloat16" else None)
    model, alone = new_model().float(), new_model().float()
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh, mp_policy=policy)
    if kind == "own divisor":
        for part in (model[0], model[2]):
            part.set_gradient_divide_factor(2 * world.size)
        for parameter in alone.parameters():
            parameter.register_hook(lambda grad: grad / 2)
    torch.testing.assert_close(
        train(model, world.rank, world.size, torch.Tensor.float),
        train(alone, prepare=torch.Tensor.float),
        rtol=0,
        atol=1e-3 if kind == "bfloat16" else 1e-6,
    )


def test_a_sharded_checkpoint_comes_back(world):
    from torch.distributed import checkpoint
    from torch.distributed.fsdp import fully_shard

    state = fully_shard(new_model(), mesh=mesh_of(world.size)).state_dict()
    loaded = {name: copy.deepcopy(value).zero_() for name, value in state.items()}
    with tempfile.TemporaryDirectory() as own:
        folder = world.broadcast_object(own)
        checkpoint.async_save(state, checkpoint_id=folder).result()
        checkpoint.load(loaded, checkpoint_id=folder)
        world.barrier()
    whole = {name: value.full_tensor() for name, value in loaded.items()}
    torch.testing.assert_close(whole, dict(new_model().state_dict()))


@pytest.mark.slow
def test_torch_compile(world):
    def model():  # DDP broadcasts the buffer from inside the compiled call.
        (built := new_model()).register_buffer("unused", torch.ones(1))
        return built

    compiled = torch.compile(nn.parallel.DistributedDataParallel(model()), backend="aot_eager")
    torch.testing.assert_close(train(compiled, world.rank, world.size), train(model()))

    @torch.compile(backend="aot_eager")
    def step(x):
        y = mpicoll.torch.allreduce(x * 2)
        dist.all_reduce(z := world.allreduce(y.detach() + 1))
        return y + z

    x, n = torch.ones(2, requires_grad=True), world.size
    (result := step(x)).sum().backward()
    assert result.tolist() == [2 * n + (2 * n + 1) * n * n] * 2
    assert x.grad.tolist() == [2 * n] * 2


@pytest.mark.slow
def test_calls_stay_out_of_the_graph_if_the_compilers_private_names_change(monkeypatch):
    class Group:
        def is_traced(self):
            return torch.compiler.is_compiling()

    step = torch.compile(lambda x: x + Group().is_traced(), backend="eager")
    with monkeypatch.context() as patch:
        patch.delattr(torch._C._dynamo.eval_frame, "_FrameAction")
        mpicoll.torch.eager.keep(Group)
    assert step(torch.zeros(1)).item() == 0


@pytest.mark.slow
def test_sharded_optimizer_state(world):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def sharded(parameters, lr):
        return ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=lr)

    model = nn.parallel.DistributedDataParallel(new_model())
    trained = train(model, world.rank, world.size, method=sharded)
    torch.testing.assert_close(trained, train(new_model()))
