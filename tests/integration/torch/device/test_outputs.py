"""A model's outputs are judged as they were when it returned them, and are not kept."""

import weakref

import pytest
import torch
from torch import nn
from verdicts import check
from watched import Net, batches, finding_of, outcome, table, train

SIZES = pytest.mark.parametrize("rows", [16, 4096])


def trained(device):
    return train(Net(), batches()).to(device).eval()


@SIZES
@pytest.mark.parametrize("edit", ["whole", "view", "quotient"])
def test_nan_that_the_program_writes_into_an_output_is_its_own(device, rows, edit):
    def program():
        model, x = trained(device), table(rows).tensors[0].to(device)
        with torch.no_grad():
            output = model(x)
            if edit == "quotient":
                output.zero_().div_(0)
            else:
                (output if edit == "whole" else output[:, 0])[x[:, 0] > 1.5] = torch.nan
            return output.cpu().numpy()

    assert outcome(program, on_fault="stop")[1]["verdict"] == "healthy"


@SIZES
def test_no_output_is_kept(device, rows):
    def program():
        model, x, alive = trained(device), table(rows).tensors[0].to(device), []
        for _ in range(4):
            with torch.no_grad():
                output = model(x)
                storage, _ = weakref.ref(output.untyped_storage()), output[:, 0].sum()
            del output
            alive.append(storage() is not None)
        return alive

    assert outcome(program)[0] == [False] * 4


class Reusing(nn.Module):
    """Returns the same memory from each call, as a model that is compiled with `reduce-overhead` does."""

    def __init__(self, model, rows, device):
        super().__init__()
        self.model, self.memory = model, torch.zeros(rows, 1, device=device)

    def forward(self, x):
        return self.memory.data.copy_(self.model(x)).detach()


@SIZES
def test_an_output_that_the_next_call_overwrites_is_still_found(device, rows):
    def program():
        model, votes = Reusing(trained(device), rows, device), 0
        for x in table(3 * rows, r3=-1.0).tensors[0].to(device).split(rows):
            with torch.no_grad():
                votes = votes + (model(x) > 0).sum()
        return votes.item()

    check(finding_of(program), op="log", module="model.features")


@SIZES
def test_rows_that_the_program_leaves_out_of_a_freed_output_are_healthy(device, rows):
    def program():
        model, total = trained(device), 0
        for x in table(3 * rows, r3=-1.0).tensors[0].to(device).split(rows):
            with torch.no_grad():
                total = total + torch.where(x[:, :1] > 0, model(x), 0).sum()
        return total.item()

    assert outcome(program)[1]["verdict"] == "healthy"


def test_a_loss_whose_memory_is_used_again_is_read_as_it_was(device):
    def program():
        model = Net().to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for x, y in batches():
            optimizer.zero_grad()
            loss = (model(x.to(device)) - y.to(device)).square().mean()
            loss.backward()
            loss.untyped_storage().fill_(255)
            optimizer.step()

    assert outcome(program, on_fault="stop")[1]["verdict"] == "healthy"
