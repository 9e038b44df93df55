"""Trains under FSDP1 as Accelerate or Lightning sets it up, or under Lightning's DDP. Sample 27 makes a NaN.

Both libraries refuse FSDP without a GPU, so each is told here that the CPU will do. The rest is their own code.
"""

import os
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

CPU = torch.device("cpu")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return (x * self.scale).abs().sqrt()


def layers():
    torch.manual_seed(0)
    return nn.Sequential(Block(), nn.Linear(4, 1))


def loader():
    x = torch.rand(48, 4, generator=torch.Generator().manual_seed(0)) + 0.5
    x[27, 0] = 0
    return DataLoader(list(x), 4)


def with_accelerate():
    from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState

    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    options = {"transformer_cls_names_to_wrap": ["Block"], "sync_module_states": False, "fsdp_version": 1}
    plugin = FullyShardedDataParallelPlugin(auto_wrap_policy="transformer_based_wrap", **options)
    plugin.set_mixed_precision("bf16")
    accelerator.state.distributed_type, accelerator.state.fsdp_plugin = DistributedType.FSDP, plugin
    PartialState().distributed_type, type(accelerator).device = DistributedType.FSDP, CPU
    model = accelerator.prepare(layers())
    optimizer, batches = accelerator.prepare(torch.optim.AdamW(model.parameters(), 0.01), loader())
    assert type(model).__name__ == "FullyShardedDataParallel"
    for batch in batches:
        accelerator.backward(model(batch).square().mean())
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def with_lightning(strategy):
    import lightning
    from lightning.pytorch.strategies import FSDPStrategy
    from torch.distributed import fsdp

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = layers()

        def training_step(self, batch, number):
            loss = self.net(batch).square().mean()
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    class OnCPU(FSDPStrategy):
        def _setup_model(self, model):
            return super()._setup_model(fsdp.FullyShardedDataParallel(model, device_id=CPU, **self.kwargs))

    strategy = OnCPU(auto_wrap_policy={Block}) if strategy == "fsdp" else strategy
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **quiet).fit(Task(), loader())


def start(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    torch.distributed.init_process_group("gloo", f"file://{os.path.abspath('store')}", rank=rank, world_size=2)
    with_accelerate() if sys.argv[1] == "accelerate" else with_lightning(sys.argv[1])


if __name__ == "__main__":
    __import__("accelerate" if sys.argv[1] == "accelerate" else "lightning")
    torch.multiprocessing.start_processes(start, nprocs=2, start_method="fork")
