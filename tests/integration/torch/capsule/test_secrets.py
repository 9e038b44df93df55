"""A capsule holds what the step read, and no password beside it. Every secret here contains `hush`."""

import pytest
import replaying
import support
from replaying import SECRETS, replay, secrets_in, with_secrets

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


@pytest.fixture(scope="module")
def faulted(tmp_path_factory):
    home = with_secrets(tmp_path_factory.mktemp("run"))
    support.script(SETTINGS, home, "settings.py")
    return replaying.run(TORCH, home, env=SECRETS, args=["--password", "hush-argument"])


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
    status, said = replaying.replay_in(faulted.home, "out")
    support.script(SETTINGS, faulted.home, "settings.py")
    assert status == 3 and "\nReproduced.\n" in said, said


def test_other_ways_to_read_a_setting(tmp_path):
    replaying.keeps_secrets(INDIRECT, tmp_path, "computed", "local", "llama")
