"""diffusers: a small UNet that learns to denoise images of 32 by 32, in batches of 4."""

import torch
from diffusers import DDPMScheduler, UNet2DModel
from turns import finish, iterations

torch.manual_seed(0)
model = UNet2DModel(
    sample_size=32,
    layers_per_block=1,
    block_out_channels=(32, 64, 64),
    down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
)
scheduler, optimizer = DDPMScheduler(), torch.optim.AdamW(model.parameters(), lr=1e-4)

for _step in iterations():
    images, noise = 2 * torch.rand(4, 3, 32, 32) - 1, torch.randn(4, 3, 32, 32)
    times = torch.randint(scheduler.config.num_train_timesteps, (4,))
    torch.nn.functional.mse_loss(model(scheduler.add_noise(images, noise, times), times).sample, noise).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
finish(*model.parameters())
