"""Hugging Face's distilgpt2, fine-tuned in a plain loop."""

import pytest
import torch
from pretrained import distilgpt2, downloaded
from torch.utils.data import DataLoader
from verdicts import check
from watched import fault_of, outcome, seed

TEXTS = [f"Run {index} ended with a loss of {index * 7 % 10}, and nobody knew why." for index in range(6)]


@pytest.fixture(scope="module")
def pretrained():
    from transformers import AutoTokenizer

    tokens = downloaded(AutoTokenizer)(TEXTS, return_tensors="pt")["input_ids"]
    return lambda: (distilgpt2(), tokens)


class Gate(torch.nn.Module):
    """An activation whose temperature is annealed, all the way to 0."""

    temperature = 1.0

    def forward(self, x):
        return x * torch.sigmoid(1.702 * x) / self.temperature * self.temperature


def fine_tune(load, planted):
    model, tokens = load()
    if planted:
        model.transformer.h[3].mlp.act = gate = Gate()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    losses = []
    for step, batch in enumerate(DataLoader(tokens, batch_size=2)):
        if planted:
            gate.temperature = 1 - step / 2
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model.transformer.h[0].attn.c_attn.weight.detach()


def test_a_fault_planted_in_one_block_is_diagnosed_to_that_block(pretrained):
    fault = fault_of(lambda: fine_tune(pretrained, planted=True), capsule_limit=0)
    check(fault, step=2, op="div", module="transformer.h.3.mlp.act", line="self.temperature", sample=None)


def test_without_the_fault_it_is_healthy_and_unchanged(pretrained):
    (losses, weight), report = outcome(lambda: fine_tune(pretrained, planted=False))
    assert (report["verdict"], report["warnings"], report["coverage"]["steps"]) == ("healthy", [], 3)
    seed()
    plain_losses, plain_weight = fine_tune(pretrained, planted=False)
    assert losses == plain_losses
    assert torch.equal(weight, plain_weight)
