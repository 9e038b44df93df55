"""Fits a line to a sensor's log, whose numbers are read by C code in the DataLoader's workers.

One of the 400 lines was cut short. Try: firstfault run examples/readings.py
"""

import ctypes

import torch
from torch.utils.data import DataLoader, Dataset

libc = ctypes.CDLL(None)
libc.strchr.restype = ctypes.c_void_p
libc.atof.argtypes, libc.atof.restype = [ctypes.c_void_p], ctypes.c_double


class Readings(Dataset):
    def __init__(self) -> None:
        self.lines = [b"level %.2f" % (hour / 200) for hour in range(400)]
        self.lines[217] = b"lev"

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, hour: int) -> tuple[torch.Tensor, torch.Tensor]:
        level = libc.atof(libc.strchr(self.lines[hour], ord(" ")))
        return torch.tensor([hour / 400]), torch.tensor([level])


def main() -> None:
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for hours, levels in DataLoader(Readings(), batch_size=16, num_workers=2):
        loss = torch.nn.functional.mse_loss(model(hours), levels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
