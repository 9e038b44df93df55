"""A capsule holds what the step read, and no password beside it. Every secret here contains `hush`."""

import json
import re
import struct

import pytest
import replaying
import support
from replaying import replay

from firstfault._cli import main
from firstfault._diagnosis.capsule import literals
from firstfault._diagnosis.capsule.definitions import Source

PIN = 918273645
SETTINGS = """
    import os

    DATABASE = "postgres://ann:hush-in-source@db"  # before: hush-in-comment
    GAIN = 2.0
    SERVICE = {"token": os.environ.get("TOKEN", "hush-default"), "offset": 0.0}
"""
TORCH = """
    import argparse, collections, configparser, dataclasses, functools, json, os, types
    from os import environ

    import lightning
    import pydantic
    import torch
    from torch import nn

    import settings

    CONFIG = json.load(open("config.json"))
    TOKEN = os.environ.get("TOKEN")
    Limits = collections.namedtuple("Limits", "top password")


    @dataclasses.dataclass(frozen=True, slots=True)
    class Options:
        scale: float = 1.0
        password: str = "hush-field"


    class Account(pydantic.BaseModel):
        rate: float
        password: str


    class Dotted(dict):
        __getattr__ = dict.__getitem__


    def shifted(x, options):
        return x + options["model"]["shift"]


    class Compress(nn.Module):
        def __init__(self, args, config, token, floor=0.0, activation="Identity"):
            super().__init__()
            self.args, self.config, self.floor = args, config, floor
            self.token = token
            self.header = "Bearer hush-literal"
            self.activation = getattr(nn, activation)()
            self.patients = torch.full((4,), int(os.environ.get("PIN", 0)), dtype=torch.int64)
            self.limits, self.options = Limits(9.0, token), Options(1.0, token)
            self.account = Account(rate=1.0, password=token)
            self.table = collections.OrderedDict(config)
            self.ini = configparser.ConfigParser()
            self.ini.read_dict({"model": {"power": "1"}, "login": {"password": token}})
            self.steps, self.which, self.spare = {"first": "double", "second": "keep"}, "a", 1e-3
            self.finish = lambda x: x * config["unit"]
            self.shift = functools.partial(shifted, options=config)

        def forward(self, x, extra):
            x = self.shift(shifted(x, CONFIG)) * settings.GAIN + settings.SERVICE["offset"]
            for kind in self.steps.values():
                x = x * 2 if kind == "double" else x
            x = x * self.config["gains"][self.which] * self.config["gains"][f"{self.which}_more"]
            x = x * self.args.scale * self.options.scale * self.account.rate * extra.scale * self.table["unit"]
            x = x.clamp(self.floor, self.limits.top) ** int(self.ini["model"]["power"]) * int(environ.get("UNIT", 1))
            return self.finish(self.activation(x)).log()

        def upload(self, key=TOKEN):
            return key, TOKEN, settings.DATABASE, self.token, self.config["db"]["password"], "hush-method"


    class Net(lightning.LightningModule):
        def __init__(self, args, api_key, width=1):
            super().__init__()
            self.save_hyperparameters()
            self.compress = Compress(args, CONFIG, api_key, activation="ReLU")
            self.head = nn.Linear(4, width)

        def forward(self, x, extra):
            return self.head(self.compress(x, extra)) * self.hparams.width


    parser = argparse.ArgumentParser()
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--password", default="hush-parser")
    net = Net(parser.parse_args(), TOKEN)
    net(torch.zeros(2, 4), types.SimpleNamespace(scale=1.0, cookie=TOKEN)).sum().backward()
    torch.optim.SGD(net.parameters(), lr=0.1).step()
"""
JAX = """
    import dataclasses, functools, json, os

    import flax.linen as nn
    import jax
    import jax.numpy as jnp
    from flax import nnx

    import firstfault

    CONFIG = json.load(open("config.json"))
    TOKEN = os.environ.get("TOKEN")


    @dataclasses.dataclass(frozen=True)
    class Options:
        mode: str
        password: str


    def shift():
        return CONFIG["model"]["shift"]


    class Linen(nn.Module):
        options: Options
        token: str

        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(jnp.log(x + shift()) if self.options.mode == "log" else x)


    class Plain(nnx.Module):
        def __init__(self, config):
            self.weight, self.config, self.token = nnx.Param(jnp.ones(4)), config, TOKEN

        def __call__(self, x):
            return (jnp.log(x) * self.weight * self.config["unit"]).sum()


    def linen(config):
        model = Linen(Options("log", TOKEN), TOKEN)

        @functools.partial(jax.jit, static_argnames="options")
        def step(params, x, options):
            grads = jax.grad(lambda p: model.apply(p, x).sum() * config["unit"] * len(options.mode))(params)
            return jax.tree.map(lambda p, g: p - g, params, grads)

        params = {"params": {"Dense_0": {"kernel": jnp.ones((4, 1)), "bias": jnp.zeros(1)}}}
        print(TOKEN, CONFIG["db"]["password"])
        for _ in range(2):
            params = step(params, jnp.zeros((2, 4)), options=model.options)


    @nnx.jit
    def update(model, x):
        model.weight[...] -= nnx.grad(lambda model: model(x))(model).weight[...]


    def with_nnx(config):
        model = Plain(config)
        for _ in range(2):
            update(model, jnp.zeros(4))


    for program in (linen, with_nnx):
        try:
            with firstfault.watch("stop", program.__name__):
                program(dict(CONFIG))
        except firstfault.Fault:
            pass
"""
KERAS = """
    import json, os

    import keras
    import numpy as np

    CONFIG = json.load(open("config.json"))


    class Compress(keras.layers.Layer):
        def __init__(self, config, token, floor=0.0):
            super().__init__()
            self.config, self.token, self.floor = config, token, floor

        def call(self, x):
            return keras.ops.log(x * CONFIG["unit"] + self.config["model"]["shift"] + self.floor)


    model = keras.Sequential([keras.Input((4,)), Compress(CONFIG, os.environ.get("TOKEN")), keras.layers.Dense(1)])
    model.password = os.environ.get("TOKEN")
    model.compile("sgd", "mse")
    model.train_on_batch(np.zeros((2, 4), "float32"), np.ones((2, 1)))
"""
INDIRECT = """
    import json, os

    import torch
    import torch.nn.functional as F
    from torch import nn

    import firstfault

    CONFIG = json.load(open("config.json"))
    TOKEN = os.environ.get("TOKEN")


    class Forwarding:
        def __init__(self, entries):
            self._entries = entries

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            return self._entries[name]


    class Computed(nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.settings = Forwarding({"unit": CONFIG["unit"], "password": TOKEN})
            self.resize, self.columns = {"mode": "nearest", "scale_factor": 1.0}, ["alpha", "beta"]
            self.stages = [{"op": "mul", "by": 1.0, "owner": TOKEN}, {"op": "add", "by": 0.0}]
            for name, value in {"gain0": torch.ones(1), "gain1": torch.ones(1), "login": TOKEN}.items():
                setattr(self, name, value)

        def forward(self, batch):
            x = F.interpolate(sum(batch[name] for name in self.columns)[None], **self.resize)[0]
            for number, stage in enumerate(self.stages):
                x = getattr(torch, stage["op"])(x, stage["by"]) * getattr(self, f"gain{number}")
            return super().forward((x * self.settings.unit).log())


    def computed():
        model = Computed()
        return model, model({"alpha": torch.zeros(2, 3), "beta": torch.zeros(2, 3), "patient": [TOKEN]}).sum()


    def local():
        config, token = dict(CONFIG), TOKEN

        class Shifted(nn.Linear):
            def forward(self, x):
                return super().forward((x + config["model"]["shift"]).log())

            def upload(self):
                return token, TOKEN

        model = Shifted(2, 2)
        return model, model(torch.zeros(2)).sum()


    def llama():
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, hub_password=TOKEN))
        for part in (model.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.gate_proj):
            nn.init.normal_(part.weight, std=1e30)
        tokens = torch.arange(8)[None]
        return model, model(input_ids=tokens, labels=tokens).loss


    for program in (computed, local, llama):
        try:
            with firstfault.watch("stop", program.__name__):
                model, loss = program()
                loss.backward()
                torch.optim.SGD(model.parameters(), lr=0.1).step()
        except firstfault.Fault:
            pass
"""
ENVIRONMENT = {"TOKEN": "hush-environment", "PIN": str(PIN)}


def prepare(home):
    config = {"unit": 1.0, "model": {"shift": 0.0, "key": "hush-nested", "lift": 0.375}, "pin": PIN, "hush-key": 1}
    config |= {"db": {"password": "hush-file"}, "gains": {"a": 1.0, "a_more": 1.0, "b": "hush-keyed"}}
    (home / "config.json").write_text(json.dumps(config))
    support.script(SETTINGS, home, "settings.py")
    return home


def secrets_in(run_folder):
    (capsule,) = run_folder.glob("attempt-*/capsule-*")
    data = b"".join(file.read_bytes() for file in capsule.iterdir())
    found = re.findall(rb"(?s).{0,40}hush.{0,12}", data)
    return found + [PIN] * (struct.pack("<i", PIN) in data)


@pytest.fixture(scope="module")
def faulted(tmp_path_factory):
    home = prepare(tmp_path_factory.mktemp("run"))
    return replaying.run(TORCH, home, env=ENVIRONMENT, args=["--password", "hush-argument"])


def test_pytorch_stores_no_secret_and_says_that_it_stores_data(faulted):
    assert secrets_in(faulted.home / "out") == []
    assert "The capsule holds data" in faulted.run.stderr
    assert replay(faulted) == (3, f"{faulted.diagnostic}\n\nReproduced.\n")


@pytest.mark.parametrize(
    ("edit", "changed"),
    [
        (("floor=0.0", "floor=0.5"), "Compress.__init__"),
        (("clamp(self.floor,", "clamp(self.spare,"), "Compress.forward"),
        (('"ReLU"', '"Sigmoid"'), "Net.__init__"),
    ],
)
def test_edits_are_still_tried(faulted, edit, changed):
    status, said = replay(faulted, edit)
    assert status == 0 and f"after the change to {changed}" in said, said


@pytest.mark.parametrize(
    ("edit", "lacking"),
    [
        (('["model"]["shift"]', '["model"].get("lift", 1.0)'), "the entry 'lift'"),
        (("clamp(self.floor,", "clamp(len(self.header),"), "the attribute header"),
    ],
)
def test_an_edit_that_needs_more_is_told_what(faulted, edit, lacking):
    status, said = replay(faulted, edit)
    assert status == 1 and f"the step uses {lacking}, which the capsule does not hold" in said, said


def test_it_replays_without_the_files(faulted):
    for name in ("train.py", "settings.py"):
        (faulted.home / name).unlink()
    result = support.firstfault("replay", "out", cwd=faulted.home)
    support.script(SETTINGS, faulted.home, "settings.py")
    assert result.status == 3 and "\nReproduced.\n" in result.stderr, result.stderr


@pytest.mark.parametrize(
    ("source", "names"),
    [(JAX, ["linen", "with_nnx"]), (INDIRECT, ["computed", "local", "llama"])],
    ids=["jax", "torch"],
)
def test_other_ways_to_read_a_setting(tmp_path, monkeypatch, capsys, source, names):
    assert support.plain(source, cwd=prepare(tmp_path), env=ENVIRONMENT).status == 0
    monkeypatch.chdir(tmp_path)
    for name in names:
        assert secrets_in(tmp_path / name) == []
        status = main.main(["replay", name])
        assert (status, capsys.readouterr().err.splitlines()[-1]) == (3, "Reproduced.")


def test_keras(tmp_path):
    faulted = replaying.run(KERAS, prepare(tmp_path), env={**ENVIRONMENT, "KERAS_BACKEND": "torch"})
    assert secrets_in(tmp_path / "out") == []
    faulted.edit(("floor=0.0", "floor=0.5"))
    result = support.firstfault("replay", "out", cwd=tmp_path)
    assert result.status == 0 and "after the change to Compress.__init__" in result.stderr, result.stderr


def test_withheld_literals_come_back_from_an_edited_file():
    text = 'é = "hush é"  # hush\nb = (f"{é}hush"  # hush\n  "hush")\n'
    text += 'c = b"hush", 123456, 7\nd = """hush\n"""\ne = "hush"\n'
    stored = literals.withhold(text, Source("a.py", text).tree, lambda node: False)
    assert "hush" not in stored and "123456" not in stored and stored.count("\n") == text.count("\n")
    assert literals.restore(stored, "x = 'new'\n" + text) == text
    edited = literals.restore(stored, text.replace('e = "hush"', 'e = "other"'))
    assert edited.splitlines()[:-1] == text.splitlines()[:-1] and literals.MARK.search(edited.splitlines()[-1])
