"""Hugging Face's Trainer and Accelerate: distilgpt2 for the whole recipe, and a small GPT-2 for the rest."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from peft import LoraConfig, get_peft_model
from pretrained import distilgpt2
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
from verdicts import check
from watched import fault_of, finding_of, identical, outcome, report_of, seed, unharmed

RARE = 49  # a token that only a planted sample has


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


class Texts(torch.utils.data.Dataset):
    def __init__(self, count=16, *, rare=None, unlabelled=(), weights=None):
        self.tokens = torch.randint(1, RARE, (count, 6), generator=torch.Generator().manual_seed(1))
        self.unlabelled, self.weights = unlabelled, weights
        if rare is not None:
            self.tokens[rare, 2] = RARE

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        tokens = self.tokens[index]
        sample = {"input_ids": tokens, "labels": torch.full_like(tokens, -100) if index in self.unlabelled else tokens}
        if self.weights is not None:
            sample["weight"] = torch.tensor(self.weights.get(index, 2.0)).log()
        return sample


class Rarity(nn.Module):
    """Scales an embedding by a function of its token that, or whose gradient, is not finite for the rare one."""

    def __init__(self, inner, phase):
        super().__init__()
        self.inner, self.phase, self.gain = inner, phase, nn.Parameter(torch.ones(()))

    def forward(self, tokens):
        distance = (RARE - tokens).unsqueeze(-1) / RARE * self.gain
        if self.phase == "forward":
            return self.inner(tokens) * (distance / distance)
        return self.inner(tokens) * distance.sqrt()


def small():
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=False))


def planted(model, phase):
    model.transformer.wte = Rarity(model.transformer.wte, phase)
    return model


def with_lora(model):
    return get_peft_model(model, LoraConfig(r=2, lora_dropout=0.1, target_modules=["c_attn"], fan_in_fan_out=True))


def trainer_for(model, data, kind=None, evaluation=None, shuffle=False, **options):
    """Two samples make a batch and two batches a step, in order: sample 9 is in the first batch of step 2."""
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    settings |= {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_steps": 2}
    arguments = TrainingArguments("trained", **settings | {"remove_unused_columns": False, **options})
    trainer = (kind or Trainer)(model, arguments, train_dataset=data, eval_dataset=evaluation)
    if not shuffle:  # transformers 4 has no option for it
        trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(data)
    return trainer


def fit(model, data, **options):
    trainer_for(model, data, **options).train()
    return [weight for weight in model.parameters() if weight.requires_grad]


def fit_weighted(data):
    class Weighted(Trainer):
        def compute_loss(self, model, inputs, **options):
            weight = inputs.pop("weight")
            return model(**inputs).loss * weight.mean()

    return fit(small(), data, kind=Weighted)


def accelerated(model, data, precision="bf16"):
    accelerator = Accelerator(cpu=True, mixed_precision=precision, gradient_accumulation_steps=2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(data, batch_size=2))
    for number, batch in enumerate(loader):  # noqa: B007
        with accelerator.accumulate(model):
            weight = batch.pop("weight", torch.ones(1))
            accelerator.backward(model(**batch).loss * weight.mean())
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return list(model.parameters())


def test_distilgpt2_with_lora_and_bfloat16_is_unchanged():
    unharmed(lambda: fit(with_lora(distilgpt2()), Texts(8), bf16=True), steps=2)


def test_distilgpt2_with_lora_and_bfloat16_has_its_fault_named():
    def program():
        fit(with_lora(planted(distilgpt2(), "forward")), Texts(8, rare=5), bf16=True)

    fault = fault_of(program, capsule_limit=0)
    check(fault, step=1, phase="forward", op="div", line="distance / distance", sample=5)
    assert fault["module"] == "base_model.model.transformer.wte"


@pytest.mark.parametrize(
    "options",
    [
        {"bf16": True, "gradient_checkpointing": True, "shuffle": True},
        {"evaluation": Texts(4), "eval_strategy": "steps", "save_strategy": "steps", "save_steps": 2},
    ],
)
def test_a_healthy_trainer_is_unchanged(options):
    unharmed(lambda: fit(small(), Texts(), **options), steps=4)


def test_a_batch_with_no_labels_beside_one_that_has_some_is_healthy():
    unharmed(lambda: fit(small(), Texts(unlabelled=(8, 9))), steps=4)


@pytest.mark.parametrize("sample", [9, 10])
@pytest.mark.parametrize(("phase", "op", "line"), [("forward", "div", "/ distance"), ("backward", "sqrt", ".sqrt()")])
def test_the_trainer_stops_at_a_fault_in_either_batch_of_a_step(phase, op, line, sample):
    fault = fault_of(lambda: fit(planted(small(), phase), Texts(rare=sample), bf16=True))
    check(fault, step=2, phase=phase, op=op, line=line, module="transformer.wte", sample=sample)
    assert fault["weights_intact"]


def test_a_bad_sample_is_traced_into_the_dataset():
    fault = fault_of(lambda: fit_weighted(Texts(weights={9: -1.0})))
    check(fault, step=2, phase="input", op="log", line=".log()", sample=9)


def test_a_fault_in_the_library_has_the_line_that_called_it_and_the_line_inside():
    fault = finding_of(lambda: fit(small(), Texts(unlabelled=(8, 9, 10, 11))))
    check(fault, code="FF0211", step=2, phase="forward", kind="nan", line=".train()", sample=None)
    assert fault["stack"][0]["file"].endswith("loss_utils.py")
    assert any("loss_utils.py" in note for note in fault["notes"])


def test_a_fault_is_stopped_before_the_checkpoint(tmp_path):
    report_of(lambda: fit(planted(small(), "backward"), Texts(rare=9), save_strategy="steps", save_steps=1))
    assert sorted(path.name for path in tmp_path.glob("trained/checkpoint-*")) == ["checkpoint-1", "checkpoint-2"]


def test_the_trainer_goes_on_under_skip_and_warn():
    def program():
        return fit(planted(small(), "backward"), Texts(rare=9))

    weights, report = outcome(program, on_fault="skip")
    assert (report["fault"]["sample"], report["coverage"]["steps"]) == (9, 3)
    assert all(weight.isfinite().all() for weight in weights)
    weights, report = outcome(program, on_fault="warn")
    seed()
    assert (report["fault"]["sample"], identical(weights, program())) == (9, True)


def test_accelerate_is_unchanged():
    unharmed(lambda: accelerated(with_lora(small()), Texts()), steps=4)


@pytest.mark.parametrize(
    ("phase", "op", "line"),
    [("forward", "div", "/ distance"), ("backward", "sqrt", ".sqrt()"), ("input", "log", ".log()")],
)
def test_accelerate_has_its_faults_named(phase, op, line):
    def program():
        if phase == "input":
            return accelerated(small(), Texts(weights={9: -1.0}))
        return accelerated(planted(small(), phase), Texts(rare=9))

    check(fault_of(program), step=2, phase=phase, op=op, line=line, sample=9, context={"number": 4})
