"""The hooks in PyTorch's method tables see every call, and the program cannot tell that they are there."""

import ast
import concurrent.futures
import json
import math
from pathlib import Path

import pytest
import torch
from support import line_of, plain, run
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from watched import Net, batches, fault_of, outcome, train

from firstfault._integrations.torch.checks.handwritten import HandwrittenUpdates

OBSERVATIONS = Path(__file__).with_name("observations.py")
NAMES = [node.name for node in ast.parse(OBSERVATIONS.read_text()).body if getattr(node, "decorator_list", None)]
HERE = Path(__file__)
NO_SUBCLASS_REPLAY = "PyTorch 2.4 refuses `as_subclass` under a dispatch mode"


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("observed")
    unwatched, watched = plain(OBSERVATIONS, cwd=folder), run(OBSERVATIONS, cwd=folder)
    assert (unwatched.status, watched.status) == (0, 0), unwatched.stderr + watched.stderr
    assert (watched.report["verdict"], watched.report["coverage"]["unwatched"]) == ("healthy", [])
    return json.loads(unwatched.stdout), json.loads(watched.stdout)


@pytest.mark.parametrize("name", NAMES)
def test_the_program_sees_what_it_would_unwatched(observed, name):
    unwatched, watched = observed
    assert watched[name] == unwatched[name]


def test_a_warning_names_the_users_line(observed):
    file, line, _ = observed[1]["the_places_of_warnings"][0]
    assert (file, line) == (str(OBSERVATIONS), line_of(OBSERVATIONS, "functional.mse_loss("))


TRAINING = """
weight = torch.ones(2, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
for step in range(3):
    optimizer.zero_grad()
    (weight * torch.log(torch.tensor(2.0 - step))).sum().backward()
    optimizer.step()
"""


def test_tables_that_are_not_as_expected_are_reported_and_the_rest_is_watched(tmp_path):
    program = "import firstfault, torch\ndel torch._C._fft.fft_fft\nwith firstfault.watch(out='out', on_fault='stop'):"
    result = plain(program + TRAINING.replace("\n", "\n    "), cwd=tmp_path)
    (unwatched,) = result.report["coverage"]["unwatched"]
    assert "fft_fft" in unwatched and "not as expected" in unwatched
    assert (result.fault["op"], result.fault["step"]) == ("log", 2)


def test_watching_can_begin_inside_the_programs_modes(tmp_path):
    program = """import firstfault, torch
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False), torch.device("cpu"), firstfault.watch(out="out", on_fault="stop"):"""
    result = plain(program + TRAINING.replace("\n", "\n    "), cwd=tmp_path)
    assert (result.fault["op"], result.fault["step"], result.report["coverage"]["unwatched"]) == ("log", 2, [])


class FunctionMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


class DispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


class Subclass(torch.Tensor):
    pass


def root_loss(output, target):
    return torch.sqrt(target - 0.5 + 0 * output).mean()  # the origin


def inside(context):
    def program(data):
        with context():
            train(Net(), data, loss=root_loss)

    return program


def with_a_subclass(data):
    train(Net(), [(x.as_subclass(Subclass), y.as_subclass(Subclass)) for x, y in data], loss=root_loss)


def on_another_thread(data):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(train, Net(), data, loss=root_loss).result()


@pytest.mark.parametrize(
    "program",
    [
        inside(FunctionMode),
        inside(DispatchMode),
        inside(lambda: torch.device("cpu")),
        pytest.param(with_a_subclass, marks=pytest.mark.skipif(torch.__version__ < "2.5", reason=NO_SUBCLASS_REPLAY)),
        on_another_thread,
    ],
    ids=["function mode", "dispatch mode", "default device", "subclass", "thread"],
)
def test_a_function_between_modules_is_named(program):
    data = batches()
    data[3][1][2] = 0
    fault = fault_of(lambda: program(data), on_fault="stop")
    assert (fault["op"], fault["step"]) == ("sqrt", 3)
    assert fault["location"]["line"] == line_of(HERE, "# the " + "origin")


def test_what_a_mode_computes_by_itself_is_blamed_on_the_mode():
    class Normalising(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result / args[1].min() if function is torch.sub else result

    data = batches()
    data[3][1][2] = 0
    with Normalising():
        fault = fault_of(lambda: train(Net(), data, loss=lambda *both: torch.sub(*both).mean()), on_fault="stop")
    assert (fault["op"], fault["location"]["line"]) == ("div", line_of(HERE, "result / " + "args"))


def sample(moves, bad_move=None):
    position = torch.full((3,), 2.0, requires_grad=True)
    for move in range(moves):
        scale = torch.tensor(-1.0 if move == bad_move else 1.0).sqrt()
        (gradient,) = torch.autograd.grad((position.square() * scale).sum(), position)
        position = (position.detach() - 0.01 * gradient + 0.1 * torch.randn(3)).requires_grad_()
    return [position]


def test_a_sampler_runs_almost_no_python_of_ours(monkeypatch):
    calls, original = [], HandwrittenUpdates.updating
    monkeypatch.setattr(HandwrittenUpdates, "updating", lambda self: calls.append(1) or original(self))
    (position,), report = outcome(lambda: sample(2000))
    assert (report["verdict"], report["coverage"]["steps"]) == ("healthy", 2000)
    assert math.isfinite(position.sum().item())
    assert 0 < len(calls) < 10


def test_a_late_fault_in_a_sampler_is_named():
    fault = fault_of(lambda: sample(2000, bad_move=1500), on_fault="stop")
    assert (fault["op"], fault["step"], fault["context"]) == ("sqrt", 1500, {"move": 1500})
