"""Classifies scikit-learn's handwritten digits, after scaling each image by the ink in its upper half.

One of the 1,797 scans has lost its upper half. Try: firstfault run examples/digits.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class InkScale(nn.Module):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        ink = images[:, :, :4].mean(dim=(2, 3), keepdim=True)
        return images / ink


class DigitReader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale = InkScale()
        self.features = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
        self.classify = nn.Linear(256, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.classify(self.features(self.scale(images)))


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None]
    images[1203, :, :4] = 0
    training, _ = random_split(TensorDataset(images, torch.tensor(digits.target)), [1500, 297])
    model = DigitReader()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(3):
        for batch, labels in DataLoader(training, batch_size=32, shuffle=True):
            loss = nn.functional.cross_entropy(model(batch), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
