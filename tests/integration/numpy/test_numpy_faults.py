"""Federations with no framework, under `firstfault run`. The line to blame ends in `# here`."""

import textwrap

import numpy as np
import pytest
from support import line_of, plain, run

PROGRAM = """
import numpy as np
ROUNDS, CLIENTS = 6, 4
rng = np.random.default_rng(0)
truth = rng.normal(size=5)
data = [(x := rng.normal(size=(20, 5)), x @ truth) for _ in range(CLIENTS)]
sizes = np.array([20.0, 30.0, 10.0, 40.0])
def local_sgd(w, x, y, lr=0.05, epochs=3):
    w = w.copy()
    for epoch in range(epochs):
        grad = x.T @ (x @ w - y) / len(x)
        w -= lr * grad
    return w
"""
LOOP = """
w_global = np.zeros(5)
{before}
for rnd in range(ROUNDS):
    updates = []
    for cid in range(CLIENTS):
        x, y = data[cid]
{client}
{server}
{after}
"""


def federation(
    server="w_global = np.mean(updates, axis=0)", client="updates.append(local_sgd(w_global, x, y))", **rest
):
    def block(text, depth):
        return textwrap.indent(textwrap.dedent(text).strip("\n"), "    " * depth)

    parts = {name: block(rest.get(name, ""), 0) for name in ("before", "after")}
    return PROGRAM + LOOP.format(server=block(server, 1), client=block(client, 2), **parts)


def in_main(source):
    return PROGRAM + "def main():" + textwrap.indent(source.removeprefix(PROGRAM), "    ") + "\nmain()\n"


def check(source, cwd, *options, line="# here", **expected):
    result = run(source, *options, cwd=cwd)
    fault = result.fault
    assert result.report["coverage"]["unwatched"] == []
    assert (fault["location"] or {}).get("line") == (line and line_of(source, line)), result.stderr
    assert {name: fault[name] for name in expected} == expected, result.stderr
    return result


EMPTY = "n = sizes * (rnd != 3)\n"
SERVERS = {
    "weights": (EMPTY + "mix = n / n.sum()  # here\nw_global = mix @ np.stack(updates)", "FF0107", "div"),
    "in place": (EMPTY + "w_global = n @ np.stack(updates)\nw_global /= n.sum()  # here", "FF0107", "div"),
    "comprehension": (
        EMPTY + "mix = [k / n.sum() for k in n]  # here\nw_global = sum(m * u for m, u in zip(mix, updates))",
        "FF0107",
        "div",
    ),
    "python floats": (
        EMPTY
        + "mix = (n / n.sum()).tolist()  # here\nw_global = 0\nfor m, u in zip(mix, updates):\n    w_global += m * u",
        "FF0107",
        "div",
    ),
    "empty cohort": (
        "kept = np.array(updates)[sizes > 50 * (rnd == 3)]\nw_global = kept.mean(0)  # here",
        "FF0209",
        "mean",
    ),
    "softmax": (
        "e = np.exp(sizes * (20 if rnd == 3 else 0.1))  # here\nw_global = (e / e.sum()) @ np.stack(updates)",
        "FF0201",
        "exp",
    ),
    "float16": (
        "wire = [(u * (1e6 if rnd == 3 else 1)).astype(np.float16) for u in updates]  # here\nw_global = sum(wire) / 4",
        "FF0202",
        "cast",
    ),
    "second moment": (
        "v = np.ones(5) - 2 * (rnd == 3)\nstep = (updates[0] - w_global) / np.sqrt(v)  # here\nw_global += step",
        "FF0103",
        "sqrt",
    ),
    "after a harmless one": (
        EMPTY + "recall = np.zeros(3) / np.zeros(3)\nmix = np.nan_to_num(recall).sum() + n / n.sum()  # here\n"
        "w_global = mix @ np.stack(updates)",
        "FF0107",
        "div",
    ),
}


@pytest.mark.parametrize("name", SERVERS)
def test_a_fault_of_the_server_has_its_line_and_round_and_no_client(tmp_path, name):
    server, code, op = SERVERS[name]
    source = federation(server)
    result = check(source, tmp_path, code=code, op=op, phase="aggregate", round=3, client=None)
    assert "cid" not in result.fault["context"]
    assert (result.status, result.fault["tensor"], result.fault["confidence"]) == (3, "w_global", "observed")


ZERO_WEIGHTS = federation(SERVERS["weights"][0])
SHAPES = {
    "in a function": in_main(ZERO_WEIGHTS),
    "a model with any name": ZERO_WEIGHTS.replace("w_global", "opinion"),
    "a model that is changed in place": ZERO_WEIGHTS.replace("w_global = mix", "view[:] = mix").replace(
        "w_global", "view"
    ),
    "warnings off": "import warnings; warnings.simplefilter('ignore')" + ZERO_WEIGHTS,
    "a long run": in_main(ZERO_WEIGHTS).replace("= 6, 4", "= 1500, 4"),
    "a class": PROGRAM
    + textwrap.dedent("""
        class Server:
            def __init__(self):
                self.weights, self.history = [np.zeros(5)], []
            def aggregate(self, updates, n):
                shares = n / n.sum()  # here
                self.weights = [sum(s * u for s, u in zip(shares, updates))]
                self.history.append(np.float64(0) / 0)
        def main():
            server = Server()
            for rnd in range(ROUNDS):
                server.aggregate([local_sgd(server.weights[0], x, y) for x, y in data], sizes * (rnd != 3))
        main()
    """),
    "returned": PROGRAM
    + textwrap.dedent("""
        def mixed(updates, shares):
            return shares @ np.stack(updates)
        def simulate():
            theta = np.zeros(5)
            for rnd in range(ROUNDS):
                n = sizes * (rnd != 3)
                theta = mixed([local_sgd(theta, x, y) for x, y in data], n / n.sum())  # here
            return theta
        print(np.abs(simulate() - truth).max())
    """),
}


@pytest.mark.parametrize("name", SHAPES)
def test_however_the_program_is_laid_out(tmp_path, name):
    check(SHAPES[name], tmp_path, kind="nan", op="div", phase="aggregate", round=3, client=None)


def test_a_client_that_diverges(tmp_path):
    source = federation(client="updates.append(local_sgd(w_global, x, y, 1e9 if (rnd, cid) == (2, 1) else 0.05, 60))")
    fault = check(source, tmp_path, line="w -= lr", kind="inf", phase="optimizer", round=2, client="1").fault
    assert fault["context"].keys() == {"rnd", "cid", "epoch"}


def test_a_client_whose_update_is_made_bad_after_its_training(tmp_path):
    client = """
        delta = (local_sgd(w_global, x, y) - w_global) * ((rnd, cid) != (4, 2))
        updates.append(w_global + delta / np.abs(delta).max())  # here
    """
    fault = check(federation(client=client), tmp_path, op="div", round=4, client="2").fault
    assert fault["phase"] != "aggregate"


def test_a_running_sum_in_the_loop_over_clients_is_aggregation(tmp_path):
    client = """
        update = local_sgd(w_global, x, y)
        n = sizes * (rnd != 3)
        total += n[cid] / n.sum() * update  # here
    """
    source = federation("w_global = total", client).replace("    updates = []", "    total = np.zeros(5)")
    check(source, tmp_path, phase="aggregate", round=3, client="0")


def test_a_model_that_is_spoilt_anew_in_each_round_is_dated_from_the_first(tmp_path):
    source = """
        "Federated k-means."
        import numpy as np
        shops = np.random.default_rng(0).normal(size=(4, 50, 2))
        def summarise(points, centroids):
            nearest = np.eye(3)[((points[:, None] - centroids) ** 2).sum(-1).argmin(1)]
            return nearest.T @ points, nearest.sum(0)
        centroids = np.array([[0.0, 0], [1, 1], [50, 50]])
        for it in range(5):
            sums, counts = zip(*[summarise(points, centroids) for points in shops])
            centroids = sum(sums) / sum(counts)[:, None]  # here
    """
    check(source, tmp_path, phase="aggregate", context={"it": 0})


def test_plain_training_has_no_aggregation(tmp_path):
    source = PROGRAM.replace("CLIENTS", "PARTS").replace("ROUNDS", "T") + textwrap.dedent("""
        w, losses = np.zeros(5), []
        for t in range(T):
            for x, y in data:
                w -= 0.1 * x.T @ (x @ w - y) / len(x)
                losses.append(np.mean((x @ w - y) ** 2))
            w = w * (t != 2) / np.linalg.norm(w * (t != 2))  # here
    """)
    check(source, tmp_path, phase="optimizer", round=None, context={"t": 2})


def test_preprocessing(tmp_path):
    before = """
        data[2][0][:, 1] = 7.0
        for site in range(CLIENTS):
            x, y = data[site]
            data[site] = (x - x.mean(0)) / x.std(0), y  # here
    """
    check(federation(before=before), tmp_path, phase="input", op="div", round=None, client="2")


def test_clients_on_threads(tmp_path):
    source = PROGRAM + textwrap.dedent("""
        from concurrent.futures import ThreadPoolExecutor
        def work(w, cid, rnd):
            x, y = data[cid]
            scale = np.sqrt(1.0 - 2 * ((rnd, cid) == (2, 1)))  # here
            return local_sgd(w, x * scale, y)
        w = np.zeros(5)
        with ThreadPoolExecutor(2) as pool:
            for rnd in range(ROUNDS):
                updates = list(pool.map(lambda cid: work(w, cid, rnd), range(CLIENTS)))
                w = np.mean(updates, axis=0)
    """)
    check(source, tmp_path, op="sqrt", client=None)


def test_a_rejected_update_is_not_blamed_for_a_later_fault(tmp_path):
    client = "updates.append(local_sgd(w_global, x, y) / np.float64(cid != 1))"
    server = """
        good = [u for u in updates if np.isfinite(u).all()]
        n = sizes[1:] * (rnd != 3)
        w_global = (n / n.sum()) @ np.stack(good)  # here
    """
    check(federation(server, client), tmp_path, round=3, client=None)


def test_stored_nan_is_not_laid_at_the_door_of_a_harmless_warning(tmp_path):
    client = """
        p = 1 / (1 + np.exp(-1e4 * (x @ w_global)))
        updates.append(w_global - 0.1 * x.T @ (1 / (1 + np.exp(-1e4 * (x @ w_global))) - y))
    """
    source = federation(client=client, before="data[2][0][3, 1] = np.nan")
    fault = check(source, tmp_path, line=None, code="FF0002", tensor="w_global", round=None, client=None).fault
    assert fault["notes"] == ["data[2][0] holds NaN or Inf too"]


def test_stored_nan_with_no_warning_at_all(tmp_path):
    assert check(federation(before="data[2][0][3, 1] = np.nan"), tmp_path, line=None, code="FF0002").status == 3


SAVED = federation(SERVERS["weights"][0] + "\nnp.save('model.npy', w_global)", after="print('done')")


@pytest.mark.parametrize("policy", ["stop", "skip"])
def test_the_run_stops_before_the_model_is_saved(tmp_path, policy):
    result = check(SAVED, tmp_path, "--on-fault", policy, round=3)
    assert (result.status, result.stdout) == (3, "")
    assert np.isfinite(np.load(tmp_path / "model.npy")).all()


def test_under_warn_the_program_goes_on_as_it_would_have(tmp_path):
    result = check(SAVED, tmp_path, "--on-fault", "warn", round=3)
    assert (result.status, result.stdout) == (0, "done\n")
    assert plain(SAVED, cwd=tmp_path).stderr in result.stderr


def test_an_accepted_fault(tmp_path):
    result = run(SAVED, "--ignore", "FF0107", cwd=tmp_path)
    assert (result.status, result.report["fault"], result.report["ignored"]["count"]) == (0, None, 1)


@pytest.mark.parametrize(
    "use", ["rng.choice(CLIENTS, p=mix)", "assert np.isfinite(mix).all()", "if np.isnan(mix).any():\n    raise OSError"]
)
def test_an_exception_that_the_value_causes(tmp_path, use):
    result = check(federation(EMPTY + "mix = n / n.sum()  # here\n" + use), tmp_path, round=3)
    assert result.status == 3
    assert "Traceback" in result.stderr


def test_names_that_leave_doubt_fill_no_field(tmp_path):
    source = federation(client="updates.append(local_sgd(w_global, x, y) * np.log(1.0 - 2 * (cid == 2)))  # here")
    source = source.replace("rnd", "t").replace("cid", "k").replace("ROUNDS", "T").replace("CLIENTS", "K")
    check(source, tmp_path, context={"t": 0, "k": 2}, round=None, client=None)


def test_the_shape_of_a_federation_is_enough_for_the_phase(tmp_path):
    source = ZERO_WEIGHTS.replace("rnd", "t").replace("cid", "k").replace("ROUNDS", "T").replace("CLIENTS", "K")
    check(source, tmp_path, phase="aggregate", context={"t": 3}, round=None)
