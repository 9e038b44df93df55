"""Lightning: a dense autoencoder that logs its loss, on batches of 32 images of MNIST's size."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from turns import finish, iterations


class Autoencoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 3))
        self.decode = nn.Sequential(nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 784))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        pixels = batch[0].flatten(1)
        loss = nn.functional.mse_loss(self.decode(self.encode(pixels)), pixels)
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *_: object) -> None:
        self.trainer.should_stop = next(steps, None) is None

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


torch.manual_seed(0)
model, steps = Autoencoder(), iterations()
loader = DataLoader(TensorDataset(torch.rand(12_800, 1, 28, 28)), batch_size=32, shuffle=True)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
lightning.Trainer(accelerator="cpu", max_epochs=-1, **quiet).fit(model, loader)
finish(*model.parameters())
