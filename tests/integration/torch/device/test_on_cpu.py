"""After a device-side assert the batch is run on the CPU. The meta device stands in for a GPU that cannot be read."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from verdicts import check
from watched import fault_of

ASSERT = "CUDA error: device-side assert triggered"


class Tagger(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.words, self.positions, self.head = nn.Embedding(20, 4), nn.Embedding(6, 4), nn.Linear(4, 3)
        self.scale, self.device = torch.ones(4, device=device), device

    def forward(self, ids):
        places = self.positions(torch.arange(ids.shape[1], device=self.device))
        return self.head(((self.words(ids) + places) * self.scale).mean(1))


def fault_after(late=0, word=1, label=1, first_class=0):
    """Sample 27, in step 3, has that word and that label. The error reaches the host `late` steps after it."""
    ids, labels = torch.arange(64 * 5).view(64, 5) % 20, torch.arange(64) % 3 + first_class
    ids[27, 2], labels[27] = word, label
    model, offset = Tagger("meta").to("meta"), torch.tensor(first_class, device="meta")
    weights = list(model.parameters())

    def program():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step, (x, y) in enumerate(DataLoader(TensorDataset(ids, labels), 8)):
            y = y.to(device="meta")
            loss = F.cross_entropy(model(x.to("meta")), y - offset if first_class else y)
            if step == 3 + late:
                raise RuntimeError(ASSERT)
            loss.backward()
            optimizer.step()

    fault = fault_of(program)
    assert all(now is before for now, before in zip(model.parameters(), weights, strict=True))
    return fault


@pytest.mark.parametrize("late", [0, 1])
def test_a_label_gets_the_answer_that_it_gets_on_the_cpu(late):
    fault = fault_after(late, label=7)
    check(fault, code="FF1301", kind="exception", step=3, sample=27, op="cross_entropy", line="F.cross_entropy")
    assert fault["cause"] == "The batch holds the label 7, and the model has 3 classes."
    assert ASSERT in fault["notes"][0]


def test_a_token_id_gets_its_module():
    check(fault_after(1, word=20), step=3, sample=27, module="words", line="self.words(ids)")


def test_a_batch_that_passes_on_the_cpu_is_only_listed():
    check(fault_after(), code="FF0912", sample=None)


def test_a_value_that_depends_on_what_is_on_the_device_blames_nothing():
    check(fault_after(label=5, first_class=5), code="FF0912", sample=None)
