"""safetensors and PyTorch files, written by those libraries."""

import argparse
import os
import random
import warnings
from math import inf, nan

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scanning import bad_tensors, damage, scan, scan_file
from torch import nn

from firstfault._tools.files import stored

WRITERS = {
    "model.safetensors": save_file,
    "model.pt": torch.save,
    "legacy.pth": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "protocol4.ckpt": lambda state, path: torch.save(state, path, pickle_protocol=4),
}
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64]
EIGHT_BIT = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu]


@pytest.fixture(params=WRITERS)
def save(request, tmp_path):
    def write(state):
        WRITERS[request.param](state, tmp_path / request.param)
        return tmp_path / request.param

    return write


def saved(value, folder):
    torch.save(value, folder / "saved.pt")
    return folder / "saved.pt"


def network():
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))


def test_a_healthy_model_is_counted(save):
    result = scan_file(save(network().state_dict()))
    assert (result["status"], result["tensors"], result["values"]) == ("ok", 7, 12 + 5 * 3)


@pytest.mark.parametrize("dtype", FLOATS + EIGHT_BIT, ids=str)
def test_nan_is_placed_in_every_type(dtype, tmp_path):
    values = torch.ones(3, 5)
    values[2, 1] = nan
    state = {"good": torch.ones(4).to(dtype), "bad": values.to(dtype), "empty": torch.ones(0, 2).to(dtype)}
    save_file(state, tmp_path / "model.safetensors")
    assert bad_tensors(tmp_path / "model.safetensors") == bad_tensors(saved(state, tmp_path)) == {"bad": [2, 1]}


@pytest.mark.parametrize("dtype", EIGHT_BIT, ids=str)
def test_every_byte_is_classified_as_pytorch_does(dtype, tmp_path):
    values = torch.arange(256, dtype=torch.uint8).view(dtype)
    (problem,) = scan_file(saved({"weight": values}, tmp_path))["problems"]
    assert problem["count"] == (~values.float().isfinite()).sum()


def test_the_state_rules_apply(save):
    state = network().state_dict()
    state["causal"] = nn.Transformer.generate_square_subsequent_mask(6)
    assert scan_file(save(state))["status"] == "ok"
    state["0.weight"][1, 2] = -inf
    state["1.running_var"][0] = -0.25
    codes = {problem["tensor"]: problem["code"] for problem in scan_file(save(state))["problems"]}
    assert codes == {"0.weight": "FF0603", "1.running_var": "FF0604"}


def test_a_tensor_of_many_windows_and_threads(save):
    values = torch.zeros(2100, 2100)
    values[1500, 7] = values[2099, 2099] = nan
    (problem,) = scan_file(save({"weight": values}))["problems"]
    assert (problem["count"], problem["index"]) == (2, [1500, 7])


def test_views_count_only_their_own_elements(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "WINDOW_BYTES", 64)
    chance = random.Random(0)
    base = torch.zeros(7, 9, 11)
    base.view(-1)[chance.sample(range(base.numel()), 30)] = nan
    views = {}
    for number in range(100):
        slices = tuple(slice(chance.randrange(size), None, chance.randint(1, 4)) for size in base.shape)
        views[f"view{number}"] = base[slices].permute(chance.sample(range(3), 3))
    problems = {problem["tensor"]: problem for problem in scan_file(saved(views, tmp_path))["problems"]}
    counts = {name: int(view.isnan().sum()) for name, view in views.items() if view.isnan().any()}
    assert 0 < len(counts) < len(views)
    assert {name: problem["count"] for name, problem in problems.items()} == counts
    assert all(views[name][tuple(problem["index"])].isnan() for name, problem in problems.items())


@pytest.mark.slow
def test_a_training_checkpoint_with_optimizer_state(tmp_path):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.arange(8.0).view(2, 4)).sum().backward()
    optimizer.step()
    checkpoint = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "arguments": argparse.Namespace(rate=0.1),
        "best_loss": inf,
        "best": torch.tensor(inf),
        "rng": [torch.get_rng_state(), np.random.get_state(), random.getstate()],
        "averages": [(torch.ones(2), np.ones((2, 2), "float32"))],
    }
    assert bad_tensors(saved(checkpoint, tmp_path)) == {}
    optimizer.state[model[0].bias]["exp_avg_sq"][2] = inf
    checkpoint["averages"][0][1][1, 0] = nan
    expected = {"optimizer.state.1.exp_avg_sq": [2], "averages.0.1": [1, 0]}
    assert bad_tensors(saved(checkpoint, tmp_path)) == expected


def test_whole_modules_have_the_names_of_their_state(tmp_path):
    model = network()
    model[0].weight.data[1, 1] = model[1].running_mean[2] = nan
    expected = {"0.weight": [1, 1], "1.running_mean": [2]}
    assert bad_tensors(saved(model, tmp_path)) == expected
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.script(model).save(tmp_path / "script.pt")
        torch.jit.script(model)._save_for_lite_interpreter(str(tmp_path / "lite.pt"))
        torch.jit.trace(model.eval(), torch.ones(2, 4), check_trace=False).save(tmp_path / "traced.pt")
    for name in ("script.pt", "lite.pt", "traced.pt"):
        assert bad_tensors(tmp_path / name) == expected


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "convert",
    [torch.Tensor.to_sparse, nn.Parameter, lambda x: x.as_subclass(Tagged), lambda x: x.expand(3, 2, 2), torch.clone],
)
def test_other_kinds_of_tensor(convert, tmp_path):
    assert bad_tensors(saved(convert(torch.eye(2)), tmp_path)) == {}
    assert len(bad_tensors(saved(convert(torch.tensor([[0, nan], [1, 0]])), tmp_path))) == 1


def test_code_in_a_checkpoint_never_runs(tmp_path):
    marker = tmp_path / "ran"

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    path = saved({"hook": MakesFolder(), "weight": torch.tensor([0, nan])}, tmp_path)
    assert bad_tensors(path) == {"weight": [1]}
    assert not marker.exists()
    torch.load(path, weights_only=False)
    assert marker.exists()


def test_a_checkpoint_that_holds_itself(tmp_path):
    state = {"weight": torch.tensor([nan])}
    state["self"] = state
    assert bad_tensors(saved(state, tmp_path)) == {"weight": [0]}


def test_a_changed_byte_is_caught_by_the_checksum(tmp_path):
    values = torch.arange(100.0)
    path = saved({"first": values, "second": torch.tensor([nan])}, tmp_path)
    path.write_bytes(path.read_bytes().replace(values[50:52].numpy().tobytes(), bytes(8)))
    result = scan_file(path)
    assert result["errors"] == ["first: damaged: its bytes do not match their checksum"]
    assert [problem["tensor"] for problem in result["problems"]] == ["second"]


def test_a_cut_safetensors_file_is_checked_up_to_the_cut(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"a": torch.tensor([nan]), "b": torch.ones(100)}, path)
    size = path.stat().st_size
    os.truncate(path, size - 10)
    result = scan_file(path)
    assert [problem["tensor"] for problem in result["problems"]] == ["a"]
    assert result["errors"] == [
        f"truncated: it has {size - 10} bytes of the {size} that it should have, and ends at tensor b"
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"shape":[2]', b'"shape":[3]', "8 bytes cannot hold F32 of shape [3]"),
        (b"[8,16]", b"[4,12]", "b overlaps"),
        (b'"F32"', b'"Q32"', "type Q32 is unknown"),
        (b'"a":', b'"a";', "not valid JSON"),
        (b'"shape"', b'"shapo"', "no valid type, shape and offsets for a"),
    ],
)
def test_damaged_safetensors_headers(old, new, message, tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"a": torch.ones(2), "b": torch.ones(2)}, path)
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    assert message in damage(path)


@pytest.mark.slow
def test_a_sharded_model(tmp_path):
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=50, n_positions=8))
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    assert scan(tmp_path)["status"] == "ok"

    model.ln_f.weight.data[3] = nan
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    index, first = tmp_path / "model.safetensors.index.json", min(tmp_path.glob("*.safetensors"))
    for target in (tmp_path, index):
        assert [problem["tensor"] for file in scan(target)["files"] for problem in file["problems"]] == ["ln_f.weight"]

    first.unlink()
    (error,) = [error for file in scan(tmp_path)["files"] for error in file["errors"]]
    assert error.startswith(f"shard {first.name} is missing")
    index.unlink()
    errors = {file["path"]: file["errors"] for file in scan(tmp_path)["files"] if file["errors"]}
    assert errors == {str(first): ["this shard is missing"]}
