import torch
from data import train_set

model = torch.nn.Linear(1, 1)
for batch in torch.utils.data.DataLoader(train_set, batch_size=2):
    model(batch.float().log()[:, None]).sum().backward()
    with torch.no_grad():
        model.weight -= 0.01 * model.weight.grad
