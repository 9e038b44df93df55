"""PyTorch federations whose server rescales the model, and some that only resemble them."""

import runpy
import textwrap

import pytest
from support import line_of, script
from watched import fault_of, outcome

import firstfault

PROGRAM = """
import copy
import torch
from torch import nn
ROUNDS, CLIENTS = {rounds}, 4
data = [(x := torch.randn(16, 6), x.sum(1, keepdim=True).sin()) for _ in range(CLIENTS)]
shared = nn.Sequential(nn.Linear(6, 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 1))
worker, velocity = copy.deepcopy(shared), {{}}
lasting = torch.optim.SGD(worker.parameters(), lr=0.02)
def train(model, x, y, lr=0.02, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=lr)
    for xb, yb in list(zip(x.split(4), y.split(4))) * 3:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(xb), yb).backward()
        optimizer.step()
    return copy.deepcopy(model.state_dict())
for rnd in range(ROUNDS):
    states = []
    for cid in range(CLIENTS):
{client}
    old = copy.deepcopy(shared.state_dict())
    mean = {{k: sum(s[k] for s in states) / CLIENTS for k in old}}
{server}
"""
CLIENTS = {
    "a copy": "states.append(train(copy.deepcopy(shared), *data[cid]))",
    "one model": "worker.load_state_dict(shared.state_dict())\nstates.append(train(worker, *data[cid]))",
    "one optimizer": """
        worker.load_state_dict(shared.state_dict())
        states.append(train(worker, *data[cid], optimizer=lasting))
    """,
    "written in place": """
        for mine, given in zip(worker.parameters(), shared.parameters()):
            mine.data.copy_(given.data)
        states.append(train(worker, *data[cid]))
    """,
}
SUM = "shared.load_state_dict({k: sum(s[k] for s in states) for k in old})  # here"
SERVERS = {
    "weights that add up to 1.5": "shared.load_state_dict({k: 1.5 * mean[k] for k in old})  # here",
    "weights that add up to 400": "shared.load_state_dict({k: 400 * mean[k] for k in old})  # here",
    "a server rate": "shared.load_state_dict({k: old[k] + 300 * (mean[k] - old[k]) for k in old})  # here",
    "a model added as if it were a change": """
        for k, p in shared.named_parameters():
            p.data += mean[k]  # here
    """,
}
MEAN = "shared.load_state_dict(mean)"
MOMENTUM = """
    velocity = {k: 0.9 * velocity.get(k, 0) + mean[k] - old[k] for k in old}
    shared.load_state_dict({k: old[k] + velocity[k] for k in old})
"""
SIGNS = "shared.load_state_dict({k: old[k] + 0.05 * (mean[k] - old[k]).sign() for k in old})"


def federation(server, client=CLIENTS["a copy"], rounds=30):
    def block(text, depth):
        return textwrap.indent(textwrap.dedent(text).strip("\n"), "    " * depth)

    return PROGRAM.format(server=block(server, 1), client=block(client, 2), rounds=rounds)


def program(source, folder):
    path = str(folder / script(source, folder))
    return lambda: runpy.run_path(path)["shared"]


def fault_in(source, folder):
    return fault_of(program(source, folder), capsule_limit=0, on_fault="stop")


def assert_aggregation_is_blamed(source, folder):
    fault = fault_in(source, folder)
    assert (fault["code"], fault["phase"], fault["client"]) == ("FF1111", "aggregate", None), fault
    assert (fault["location"]["line"], fault["round"], fault["context"]) == (line_of(source, "# here"), 0, {"rnd": 0})


@pytest.mark.parametrize("client", CLIENTS)
def test_a_sum_in_place_of_a_mean(tmp_path, client):
    assert_aggregation_is_blamed(federation(SUM, CLIENTS[client]), tmp_path)


@pytest.mark.parametrize("server", SERVERS)
def test_other_mechanisms(tmp_path, server):
    assert_aggregation_is_blamed(federation(SERVERS[server]), tmp_path)


def test_a_noted_client_is_not_named(tmp_path):
    client = f"import firstfault\nfirstfault.note(client=cid)\n{CLIENTS['a copy']}"
    try:
        fault = fault_in(federation(SUM, client), tmp_path)
    finally:
        firstfault.note(client=None)
    assert (fault["code"], fault["client"]) == ("FF1111", None)


@pytest.mark.parametrize("server", [MEAN, MOMENTUM, SIGNS])
def test_a_client_that_diverges_under_a_sound_server_is_still_named(tmp_path, server):
    client = "states.append(train(copy.deepcopy(shared), *data[cid], 50 if (rnd, cid) == (3, 2) else 0.02))"
    fault = fault_in(federation(server, client), tmp_path)
    assert (fault["round"], fault["client"]) == (3, "2"), fault


def test_a_client_that_scales_up_what_it_sends_is_not_the_aggregations_fault(tmp_path):
    client = CLIENTS["a copy"] + "\nstates[-1] = {k: v * (20 if cid == 1 else 1) for k, v in states[-1].items()}"
    assert fault_in(federation(MEAN, client), tmp_path)["code"] != "FF1111"


@pytest.mark.parametrize(("total", "rate"), [(2.2, 2e-5), (0.3, 0.02)])
def test_a_model_that_is_rescaled_and_stays_finite_gets_a_warning(tmp_path, total, rate):
    source = federation(f"shared.load_state_dict({{k: {total} * mean[k] for k in old}})  # here", rounds=4)
    warnings = outcome(program(source.replace("0.02", str(rate)), tmp_path))[1]["warnings"]
    assert [warning["location"]["line"] for warning in warnings if warning["code"] == "FF1111"] == [
        line_of(source, "# here")
    ]


@pytest.mark.parametrize("server", [MEAN, MOMENTUM, SIGNS])
def test_sound_servers_are_healthy(tmp_path, server):
    report = outcome(program(federation(server, rounds=8), tmp_path))[1]
    assert (report["verdict"], report["warnings"]) == ("healthy", [])


@pytest.mark.parametrize(
    ("change", "phase"),
    [
        ("length = torch.cat([d.flatten() for d in delta.values()]).norm()\nscale = length / length  # here", "clip"),
        ("count = torch.tensor(float(cid != 2))\nscale = count / count  # here", "aggregate"),
    ],
)
@pytest.mark.parametrize("renamed", [False, True])
def test_arithmetic_on_an_update_has_its_own_phase(tmp_path, change, phase, renamed):
    client = f"""state = train(copy.deepcopy(shared), *data[cid])
delta = {{k: (v - state[k]) * (cid != 2) for k, v in shared.state_dict().items()}}
{change}
states.append({{k: v - delta[k] * scale for k, v in shared.state_dict().items()}})"""
    source = federation(MEAN, client)
    for old, new in {"rnd": "t", "cid": "i", "ROUNDS": "T", "CLIENTS": "N", "states": "scores"}.items():
        source = source.replace(old, new) if renamed else source
    fault = fault_in(source, tmp_path)
    assert (fault["location"]["line"], fault["phase"]) == (line_of(source, "# here"), phase)


def test_a_program_that_tests_its_loss_and_starts_again_goes_on(tmp_path):
    server = """
        rate = 4 if rnd < 6 else 1
        new = {k: rate * mean[k] for k in old}
        if not all(v.isfinite().all() for v in new.values()) or rnd == 6:
            new = first
        shared.load_state_dict(new)
    """
    source = federation(server, rounds=9).replace("for rnd", "first = copy.deepcopy(shared.state_dict())\nfor rnd")
    report = outcome(program(source, tmp_path), capsule_limit=0)[1]
    assert (report["verdict"], report["findings"][0]["code"]) == ("suspect", "FF1111")
