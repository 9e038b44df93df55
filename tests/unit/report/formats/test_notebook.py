"""`%load_ext firstfault`, and a fault's own display, in a real kernel. The tests share one."""

import json
import sys
import tempfile
import textwrap
from dataclasses import dataclass, field
from unittest.mock import ANY

import pytest
from support import TIME_LIMIT, environment, firstfault, read_report

jupyter_client = pytest.importorskip("jupyter_client")
pytestmark = pytest.mark.slow

MODEL = """
    import torch, firstfault
    from torch import nn

    class Scale(nn.Module):
        def forward(self, x):
            return x / x.sum(1, keepdim=True)  # <b>$1 and $2</b>

    def train(bad=None):
        torch.manual_seed(0)
        model = nn.Sequential(Scale(), nn.Linear(3, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(5):
            x = torch.rand(4, 3) * (step != bad)
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return model[1].weight.tolist()
"""


@dataclass
class Cell:
    status: str = ""
    number: int = 0
    stdout: str = ""
    stderr: str = ""
    errors: list = field(default_factory=list)
    displays: list = field(default_factory=list)


class Notebook:
    def __init__(self, client, folder):
        self._client, self.folder = client, folder

    def run(self, source):
        cell = Cell()

        def hear(message):
            sort, content = message["msg_type"], message["content"]
            if sort == "stream":
                setattr(cell, content["name"], getattr(cell, content["name"]) + content["text"])
            elif sort == "error":
                cell.errors.append(content)
            elif sort in ("display_data", "execute_result"):
                cell.displays.append(content["data"])

        options = {"output_hook": hear, "timeout": TIME_LIMIT, "stop_on_error": False}
        reply = self._client.execute_interactive(textwrap.dedent(source).strip(), **options)["content"]
        cell.status, cell.number = reply["status"], reply["execution_count"]
        return cell

    def runs(self):
        return sorted(path for path in self.folder.glob("firstfault-runs/2*"))

    def latest(self):
        return read_report(self.folder / "firstfault-runs/latest")


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    with tempfile.TemporaryDirectory() as sockets:  # the path of a socket must be short
        manager = jupyter_client.KernelManager(transport="ipc", ip=f"{sockets}/k", connection_file=f"{sockets}/k.json")
        manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        manager.start_kernel(cwd=folder, env=environment({"IPYTHONDIR": sockets}))
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(TIME_LIMIT)
            notebook = Notebook(client, folder)
            notebook.model = notebook.run(MODEL)
            notebook.weights = notebook.run("print(train())").stdout
            yield notebook
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


@pytest.fixture
def notebook(kernel):
    assert kernel.run("%load_ext firstfault").status == "ok"
    yield kernel
    assert kernel.run("%unload_ext firstfault").status == "ok"


def test_a_cell_that_trains_nothing_leaves_no_trace(notebook):
    before = notebook.runs(), notebook.latest()
    assert notebook.run("import numpy as np; a = np.log(np.ones(2)); print(1)") == Cell("ok", ANY, "1\n")
    assert (notebook.runs(), notebook.latest()) == before


def test_a_healthy_cell_is_unchanged_and_gets_one_line(notebook):
    cell = notebook.run("print(train())")
    assert (cell.status, cell.stdout) == ("ok", notebook.weights)
    assert cell.stderr == "firstfault: healthy: watched 5 steps of torch in 1 process\n"


def test_a_fault_stops_its_cell_and_shows_itself_and_later_cells_are_watched(notebook):
    for bad in (3, 1):
        cell = notebook.run(f"train({bad})\nprint('went on')")
        (display,), (error,) = cell.displays, cell.errors
        assert (cell.status, cell.stdout, error["ename"], len(error["traceback"])) == ("error", "", "Fault", 1)
        place = f"Cell In[{notebook.model.number}]:6"
        assert f"--> {place}  (step={bad})" in display["text/plain"]
        assert place in display["text/html"] and ">x / x.sum(1, keepdim=True)</span>" in display["text/html"]
        assert "&lt;b&gt;$1" in display["text/html"] and "<b>$1" not in display["text/html"]
        fault = notebook.latest()["fault"]
        assert (fault["op"], fault["step"]) == ("div", bad)
        assert (fault["stack"][-1]["file"], fault["stack"][-1]["line"]) == (f"Cell In[{cell.number}]", 1)
        assert notebook.run("print(train())").stdout == notebook.weights
        assert notebook.latest()["verdict"] == "healthy"


def test_the_fault_of_a_cell_can_be_replayed(notebook):
    notebook.run("train(2)")
    result = firstfault("replay", cwd=notebook.folder)
    assert result.status == 3 and "div made NaN" in result.stderr, result.stderr


def test_an_exception_with_a_fault_behind_it_gets_both(notebook):
    cell = notebook.run("net = nn.Linear(2, 1); out = net((-torch.ones(1, 2)).sqrt())\nassert not out.isnan().any()")
    assert [error["ename"] for error in cell.errors] == ["AssertionError", "Fault"]
    assert f"Cell In[{cell.number}]:1" in cell.displays[0]["text/plain"]


def test_a_fault_that_the_cell_swallows_still_fails_it(notebook):
    cell = notebook.run("try: train(1)\nexcept Exception: pass")
    assert (cell.status, len(cell.displays)) == ("error", 1)


def test_an_ordinary_exception_is_left_alone(notebook):
    cell = notebook.run("{}['missing']")
    assert (cell.status, [error["ename"] for error in cell.errors], cell.displays) == ("error", ["KeyError"], [])
    assert cell.stderr == ""


@pytest.mark.parametrize("source", ["%%time\ntrain(2)", "%%capture\ntrain(2)", "with firstfault.watch(): train(2)"])
def test_a_fault_inside_a_magic_or_a_block_is_shown_once(notebook, source):
    cell = notebook.run(source)
    assert (cell.status, len(cell.displays)) == ("error", 1)
    assert "div made NaN at step 2" in cell.displays[0]["text/plain"]


def test_the_magic_sets_options(notebook):
    cell = notebook.run("%firstfault --on-fault skip\ntrain(2);")
    assert (cell.status, len(cell.displays)) == ("ok", 1) and "skipped 1 bad step (at 2)" in cell.stderr
    assert "stop, warn or skip" in notebook.run("%firstfault --on-fault panic").stderr
    assert notebook.run("train(2);").status == "ok"
    assert notebook.run("%firstfault\ntrain(2)").status == "error"


def test_unloading_ends_the_watch_and_loading_starts_it_at_once(kernel):
    assert kernel.run("%load_ext firstfault\ntrain(2)").status == "error"
    before = kernel.runs()
    assert "nan" in kernel.run("%unload_ext firstfault\nprint(train(2))").stdout
    cell = kernel.run("print(train(2))")
    assert (cell.status, cell.stderr, kernel.runs()) == ("ok", "", before) and "nan" in cell.stdout


def test_a_fault_shows_itself_without_the_extension(kernel):
    cell = kernel.run("try:\n with firstfault.watch(): train(2)\nexcept firstfault.Fault as error: kept = error\nkept")
    assert cell.status == "ok" and "divided zero by zero" in cell.displays[0]["text/html"]
    assert "divided zero by zero" in kernel.run("raise kept").displays[0]["text/html"]


def test_a_fault_with_no_run_behind_it_keeps_its_traceback(kernel):
    cell = kernel.run("firstfault.aggregate([[torch.tensor([float('nan')])]])")
    assert cell.displays == [] and "Cell" in json.dumps(cell.errors[0]["traceback"])
