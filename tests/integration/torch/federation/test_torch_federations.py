"""Federations of PyTorch models, under `watch` in this process. The line to blame ends in `# here`."""

import runpy
import textwrap
import warnings

import numpy as np
import pytest
import torch
from support import line_of, script
from watched import fault_of, identical, outcome, unharmed

import firstfault
from firstfault._runtime import process

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

PROGRAM = """
import copy
import numpy as np
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
ROUNDS, CLIENTS, WIDTH = 4, 3, 8
data = [(x := torch.randn(24, 4), x.sum(1, keepdim=True)) for _ in range(CLIENTS)]
sizes = [20, 30, 10]
def train(model, x, y, lr=0.02, epochs=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    for epoch in range(epochs):
        for xb, yb in zip(x.split(8), y.split(8)):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(xb), yb).backward()
            optimizer.step()
    return model
{before}
shared = nn.Sequential(nn.Linear(4, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 1))
for rnd in range(ROUNDS):
    models, states = [], []
    n = torch.tensor(sizes) * (rnd != 2)
    for cid in range(CLIENTS):
        models.append(local := train(copy.deepcopy(shared), *data[cid]))
        state = local.state_dict()
{client}
        states.append(state)
{server}
"""
MEAN = "shared.load_state_dict({k: sum(s[k] for s in states) / CLIENTS for k in states[0]})"


def federation(server=MEAN, client="", before=""):
    def block(text, depth):
        return textwrap.indent(textwrap.dedent(text).strip("\n"), "    " * depth)

    return PROGRAM.format(server=block(server, 1), client=block(client, 2), before=block(before, 0))


def program(source, folder):
    path = str(folder / script(source, folder))
    return lambda: runpy.run_path(path)["shared"]


def check(source, folder, line="# here", **expected):
    fault = fault_of(program(source, folder), capsule_limit=0)
    assert fault["location"]["line"] == line_of(source, line), fault
    assert {name: fault[name] for name in expected} == expected, fault
    return fault


SERVERS = {
    "a comprehension": """
        mix = n / n.sum()  # here
        shared.load_state_dict({k: sum(m * s[k] for m, s in zip(mix, states)) for k in states[0]})
    """,
    "in place on a copy": """
        total = copy.deepcopy(states[0])
        for k in total:
            total[k] = total[k] * float(n[0])
            for i in (1, 2):
                total[k] += states[i][k] * int(n[i])
            total[k] /= int(n.sum())  # here
        shared.load_state_dict(copy.deepcopy(total))
    """,
    "parameters": """
        with torch.no_grad():
            for p, *theirs in zip(shared.parameters(), *(m.parameters() for m in models)):
                p.copy_(sum(k * q for k, q in zip(n, theirs)) / n.sum())  # here
    """,
    "data": """
        for p, *theirs in zip(shared.parameters(), *(m.parameters() for m in models)):
            p.data.zero_()
            for k, q in zip(n, theirs):
                p.data += k * q.data
            p.data /= n.sum()  # here
    """,
    "a vector": """
        flat = torch.stack([parameters_to_vector(m.parameters()) for m in models])
        mix = n / n.sum()  # here
        vector_to_parameters(mix @ flat, shared.parameters())
    """,
    "through state_dict": """
        for k, value in shared.state_dict().items():
            value.copy_(sum(m * s[k] for m, s in zip(n, states)) / n.sum())  # here
    """,
    "numpy weights": """
        counts = n.numpy()
        mix = counts / counts.sum()  # here
        shared.load_state_dict({k: sum(float(m) * s[k] for m, s in zip(mix, states)) for k in states[0]})
    """,
    "numpy arrays": """
        arrays = [[v.numpy() for v in s.values()] for s in states]
        counts = n.numpy()
        merged = [sum(c * a for c, a in zip(counts, layer)) / counts.sum() for layer in zip(*arrays)]  # here
        shared.load_state_dict({k: torch.tensor(a) for k, a in zip(states[0], merged)})
    """,
    "numpy into parameters": """
        for p, *theirs in zip(shared.parameters(), *(m.parameters() for m in models)):
            summed = sum(int(k) * q.detach().numpy() for k, q in zip(n, theirs))
            p.data = torch.from_numpy(summed / int(n.sum()))  # here
    """,
    "through python floats": """
        mix = (n / n.sum()).tolist()  # here
        shared.load_state_dict({k: sum(m * s[k] for m, s in zip(mix, states)) for k in states[0]})
    """,
    "a server optimizer": """
        for k, p in shared.named_parameters():
            p.grad = p.data - sum(m * s[k] for m, s in zip(n, states)) / n.sum()  # here
        torch.optim.SGD(shared.parameters(), lr=1.0).step() if rnd == 2 else None
    """,
    "after harmless ones": """
        recall, spread = torch.zeros(3) / 0, np.zeros(3) / 0
        mix = n / n.sum() + recall.nan_to_num() + float(np.nansum(spread))  # here
        shared.load_state_dict({k: sum(m * s[k] for m, s in zip(mix, states)) for k in states[0]})
    """,
}


@pytest.mark.parametrize("name", SERVERS)
def test_a_total_weight_of_zero(tmp_path, name):
    expected = {"code": "FF0107", "kind": "nan", "op": "div", "phase": "aggregate", "round": 2, "client": None}
    fault = check(federation(SERVERS[name]), tmp_path, step=27, **expected)
    assert "cid" not in fault["context"]


def test_a_model_that_is_larger_than_the_tape(tmp_path):
    source = federation(SERVERS["a comprehension"], before="WIDTH = 100_000").replace("lr=0.02", "lr=1e-9")
    check(source, tmp_path, code="FF0107", round=2, confidence="reproduced")


@pytest.mark.parametrize(
    ("server", "code", "op"),
    [
        ("torch.stack([s[k].float() for s in states])[n > 0].mean(0)", "FF0209", "mean"),
        ("sum((s[k] * (1e9 if rnd == 2 else 1)).half() for s in states) / 3", "FF0202", "half"),
        ("states[0][k] / (states[0][k] * 0 + 1 - 2 * (rnd == 2)).sqrt()", "FF0103", "sqrt"),
        ("states[0][k] * (1e308 * (10 if rnd == 2 else 0) * 0 + 1)", "FF0504", "mul"),
    ],
)
def test_other_causes(tmp_path, server, code, op):
    source = federation(f"merged = {{k: {server} for k in states[0]}}  # here\nshared.load_state_dict(merged)")
    check(source, tmp_path, code=code, op=op, phase="aggregate", round=2, weights_intact=True)


MOMENTUM = """
    for k, current in shared.state_dict().items():
        change = sum(s[k] for s in states) / CLIENTS - current
        if current.is_floating_point():
            {}
"""


@pytest.mark.parametrize(
    "ending",
    [
        "merged[k] = current + (1 + 50 * (rnd == 2)) * change  # here\n            merged[k] = merged[k].clone()\n"
        "    shared.load_state_dict(merged, strict=False)",
        "current.add_(change, alpha=1 + 50 * (rnd == 2))  # here",
    ],
)
def test_server_momentum_makes_a_variance_negative(tmp_path, ending):
    source = federation(MOMENTUM.format(ending), before="merged = {}")
    check(
        source, tmp_path, code="FF0604", kind="silent", phase="aggregate", tensor="1.running_var", round=2, client=None
    )


@pytest.mark.parametrize(
    ("client", "code"),
    [
        ("state = {k: (d := v * ((rnd, cid) != (2, 0))) / d.abs().max() for k, v in state.items()}  # here", "FF0107"),
        ("if (rnd, cid) == (2, 0):\n    state['0.weight'][0, 0] = float('nan')  # here", "FF0504"),
        (
            "c = np.log(np.e - 9 * ((rnd, cid) == (2, 0)))  # here\nstate = {k: v * c for k, v in state.items()}",
            "FF0102",
        ),
    ],
)
def test_a_client_hands_in_a_bad_update_before_the_others_train(tmp_path, client, code):
    fault = check(federation(client=client), tmp_path, code=code, round=2, client="0", step=21)
    assert fault["phase"] != "aggregate"


def test_a_variance_that_numpy_makes_negative_is_found_in_the_source(tmp_path):
    before = """
        def stretched(old, new, rate):
            moved = [a + rate * (b - a) for a, b in zip(old, new)]  # here
            return moved
        def model_with(arrays):
            model = copy.deepcopy(shared)
            model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, arrays or ()))), strict=False)
            return model
        arrays = None
    """
    server = """
        old, new = ([v.numpy() for v in state.values()] for state in (shared.state_dict(), states[0]))
        arrays = stretched(old, new, 50 if rnd == 2 else 1)
    """
    source = federation(server, before=before).replace("train(copy.deepcopy(shared)", "train(model_with(arrays)")
    check(source, tmp_path, code="FF0604", phase="aggregate", confidence="inferred", context={"rnd": 2})


def test_a_running_sum_overflows_while_clients_still_train(tmp_path):
    client = "total = {k: total[k] + (v.clamp(0.9, 1) * 15_000 * rnd).half() for k, v in state.items()}  # here"
    source = federation("rnd < 2 or shared.load_state_dict(total)", client)
    source = source.replace(
        "    models, states", "    total = dict.fromkeys(shared.state_dict(), 0)\n    models, states"
    )
    source = source.replace("rnd", "t").replace("ROUNDS", "T").replace("CLIENTS", "K").replace("states.append", "id")
    check(source, tmp_path, code="FF0202", op="add", phase="aggregate", round=None, client="2")


def test_a_fault_in_local_training_keeps_its_phase(tmp_path):
    source = federation(before="data[1][1][9] = 1e30")
    check(source, tmp_path, line="mse_loss", phase="forward", round=0, client="1")


def test_a_client_that_diverges(tmp_path):
    source = federation().replace("*data[cid])", "*data[cid], 5 if (rnd, cid) == (2, 1) else 0.02, 30)")
    source = source.replace(" nn.BatchNorm1d(WIDTH),", "")
    fault = fault_of(program(source, tmp_path), capsule_limit=0)
    assert (fault["round"], fault["client"]) == (2, "1"), fault


PREPARED = """
    raw = np.random.default_rng(0).uniform(1, 2, size=(CLIENTS, 24, 4))
    raw[1, 13, 2] = -1
    ratio = np.zeros(2) / 0
    logs = np.log(raw)  # here
    data = [(torch.tensor(x).float(), torch.ones(24, 1)) for x in logs]
"""


def test_numpy_preprocessing(tmp_path):
    source = federation(before=PREPARED).replace(" nn.BatchNorm1d(WIDTH),", "")
    check(source, tmp_path, code="FF0102", phase="input", step=4, round=0, client="1")


def test_numpy_preprocessing_behind_a_loader(tmp_path):
    loader = "torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 8)"
    source = federation(before=PREPARED).replace("zip(x.split(8), y.split(8))", loader)
    check(source.replace(" nn.BatchNorm1d(WIDTH),", ""), tmp_path, op="log", phase="input", sample=13, client="1")


def test_stored_nan_is_not_blamed_on_a_harmless_warning(tmp_path):
    source = federation(before="ratio = np.zeros(2) / 0\ndata[1][0][3, 0] = float('nan')")
    fault = fault_of(program(source.replace(" nn.BatchNorm1d(WIDTH),", ""), tmp_path), capsule_limit=0)
    assert (fault["code"], fault["client"]) == ("FF0502", "1")


def test_harmless_values_change_nothing(tmp_path):
    server = """
        mix = torch.where(n > 0, n / n.sum(), 1 / 3)
        counts = n.numpy()
        scale = np.nan_to_num(counts / counts, nan=1.0)
        states[0]["0.bias"].div_(0).nan_to_num_(0, 0, 0)
        shared.load_state_dict({k: sum(m * c * s[k] for m, c, s in zip(mix, scale, states)) for k in states[0]})
    """
    report = unharmed(program(federation(server), tmp_path), steps=36)
    assert report["coverage"]["frameworks"] == ["torch"]


def test_skip_drops_the_round(tmp_path):
    server = SERVERS["a comprehension"]
    model, report = outcome(program(federation(server), tmp_path), on_fault="skip", capsule_limit=0)
    assert [(skip["round"], skip["phase"]) for skip in report["skips"]] == [(2, "aggregate")]
    torch.manual_seed(0)
    without = federation(server).replace("shared.load_state_dict", "rnd == 2 or shared.load_state_dict")
    assert identical(model, program(without, tmp_path)())


def test_warn_lets_the_value_through(tmp_path):
    model, report = outcome(program(federation(SERVERS["numpy arrays"]), tmp_path), on_fault="warn")
    assert (report["fault"]["round"], report["stopped"]) == (2, False)
    assert model[0].weight.isnan().all()


def test_an_accepted_fault_is_not_told_again_as_its_echo(tmp_path):
    with firstfault.watch(out=tmp_path / "out", ignore="FF0107") as watch:
        program(federation(SERVERS["a comprehension"]), tmp_path)()
    assert (watch.report["fault"], watch.report["ignored"]["count"]) == (None, 1)


def test_the_origin_of_an_update_that_leaves_in_a_message(tmp_path):
    source = """
        import numpy as np
        def fit():
            update = np.arange(5.0) / np.arange(5.0)  # here
            recall = np.zeros(4) / 0
            return update.tobytes()
        shared = fit()
    """
    with firstfault.watch(out=tmp_path / "out"):
        sent = np.frombuffer(program(source, tmp_path)())
        origin, stranger = (
            process.current().integrations.origin_of_sent([array]) for array in (sent, np.full(4, np.nan))
        )
    assert (origin.location.line, origin.code, stranger) == (line_of(source, "# here"), "FF0107", None)


def test_numpy_alone_under_watch(tmp_path):
    source = """
        import numpy as np
        shared = np.ones(3)
        for rnd in range(4):
            updates = [shared - 0.1 * lr * shared for lr in (1, 2)]
            shared = sum(updates) * (rnd != 2) / np.float64(rnd != 2)  # here
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(source, tmp_path, round=2, phase="aggregate", tensor="shared")
    assert [(str(warning.message), warning.lineno) for warning in caught] == [
        ("invalid value encountered in divide", 5)
    ]
