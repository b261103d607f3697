"""The recipes of docs/pytorch.md on tiny models, with mpicoll and then Gloo. For 2 ranks.

torchrun --nproc-per-node=2 torch_libraries.py FOLDER
"""

import sys

import lightning
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader
from transformers.distributed import DistributedConfig

import mpicoll.torch

FOLDER = sys.argv[1]
TOKENS = torch.randint(32, (16, 6), generator=torch.Generator().manual_seed(0))
EXAMPLES = [{"input_ids": row, "labels": row} for row in TOKENS]


def new_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    )


def trained_weights(model):
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    assert not weights.equal(torch.nn.utils.parameters_to_vector(new_model().parameters()))
    assert weights.equal(mpicoll.get_comm().broadcast(weights))
    return weights


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = new_model()

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss, sync_dist=True, on_epoch=True, batch_size=len(batch["labels"]))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def with_lightning(backend):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=DDPStrategy(process_group_backend=backend),
        max_epochs=1,
        default_root_dir=FOLDER,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(module := Module(), DataLoader(EXAMPLES, batch_size=2))
    return trained_weights(module), trainer.callback_metrics["loss_epoch"]


def with_accelerate(backend):
    accelerator = Accelerator(cpu=True)
    model = new_model()
    model, optimizer, batches = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), lr=0.1), DataLoader(EXAMPLES, batch_size=2)
    )
    assert len(batches) == 4
    for batch in batches:
        optimizer.zero_grad()
        accelerator.backward(loss := model(**batch).loss)
        optimizer.step()
    return trained_weights(model), accelerator.gather(loss.detach())


def with_trainer(backend):
    arguments = transformers.TrainingArguments(
        f"{FOLDER}/{backend}", use_cpu=True, per_device_train_batch_size=2, num_train_epochs=1
    )
    trainer = transformers.Trainer(new_model(), arguments, train_dataset=EXAMPLES)
    outcome = trainer.train()
    assert outcome.global_step == 4
    return trained_weights(trainer.model), outcome.training_loss


def with_tp_plan(backend):
    (whole := new_model()).save_pretrained(f"{FOLDER}/whole")
    dist.barrier()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        f"{FOLDER}/whole", distributed_config=DistributedConfig(tp_size=dist.get_world_size())
    )
    weight = model.model.layers[0].mlp.up_proj.weight
    assert getattr(weight, "to_local", weight.detach)().shape == (16, 16)
    torch.testing.assert_close(logits := model(TOKENS).logits, whole(TOKENS).logits)
    return logits


def results(backend):
    found = {}
    for library in (with_lightning, with_accelerate, with_trainer, with_tp_plan):
        AcceleratorState._reset_state(reset_partial_state=True)
        found[library.__name__] = library(backend)  # The first starts the group for all.
        assert dist.get_backend() == backend
    dist.destroy_process_group()
    return found


torch.testing.assert_close(ours := results("mpicoll"), results("gloo"), rtol=0, atol=0)
print("as on Gloo:", *ours)
