"""Random programs with side effects and a harmless NaN must have the same effects, watched or not."""

import contextlib
import os
import random
import runpy
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
from watched import Net, batches, outcome, report_of, seed, train


@dataclass
class Effect:
    """Code to set a resource up, to use it in a model or a dataset, and to tell its final state. NAME is its name."""

    make: str
    use: str
    tell: str


FILES = [
    Effect("open('NAME', 'w')", "NAME.write('x' * 3000)", "NAME.close()"),
    Effect("open('NAME', 'w')", "print('line', file=NAME, flush=True)", "NAME.close()"),
    Effect("'NAME'", "with open(NAME, 'a') as file: file.write('line')", "None"),
    Effect("os.open('NAME', os.O_WRONLY | os.O_CREAT)", "os.write(NAME, b'line')", "os.close(NAME)"),
    Effect("open('source', 'rb', buffering=0)", "noise += NAME.read(1)[0] / 255", "NAME.tell(), NAME.close()"),
    Effect("open('source', 'rb', buffering=16)", "noise += sum(NAME.read(7)) / 999", "NAME.tell(), NAME.close()"),
    Effect("os.mkdir('NAME')", "pathlib.Path('NAME', str(len(os.listdir('NAME')))).touch()", "None"),
    Effect("logger('NAME')", "NAME.warning('line')", "NAME.handlers.pop().close()"),
    Effect("database('NAME', None)", "NAME.execute('insert into seen values (1)')", "rows(NAME)"),
    Effect("database('NAME', 'deferred')", "NAME.execute('insert into seen values (1)')", "rows(NAME)"),
    Effect("np.memmap('NAME', np.int64, 'w+', shape=1)", "NAME[0] += 1", "NAME.tolist()"),
    Effect("torch.zeros(1).share_memory_()", "NAME.add_(1)", "NAME.tolist()"),
    Effect("multiprocessing.Value('i')", "NAME.value += 1", "NAME.value"),
]
QUEUES = [
    Effect("filled(multiprocessing.SimpleQueue())", "noise += NAME.get() / 999", "NAME.get(), NAME.close()"),
    Effect("filled(queue.Queue())", "noise += NAME.get() / 999", "NAME.qsize()"),
    Effect("queue.SimpleQueue()", "NAME.put(1)", "NAME.qsize()"),
    Effect("collections.deque(range(999))", "noise += NAME.popleft() / 999", "len(NAME)"),
    Effect("os.pipe()", "os.write(NAME[1], b'x')", "os.close(NAME[1]), os.read(NAME[0], 9999), os.close(NAME[0])"),
    Effect("socket.socketpair()", "NAME[0].send(b'x')", "NAME[1].recv(9999), [end.close() for end in NAME]"),
    Effect("multiprocessing.Semaphore(0)", "NAME.release()", "NAME.get_value()"),
    Effect("(number for number in range(999))", "noise += next(NAME) / 999", "next(NAME)"),
    Effect("[]", "NAME.append(noise)", "NAME"),
    Effect("0", "global NAME; NAME += 1", "NAME"),
]
GENERATORS = [
    Effect("random", "noise += NAME.random()", "NAME.random()"),
    Effect("random.Random(1)", "noise += NAME.gauss(0, 1)", "NAME.random()"),
    Effect("np.random", "noise += NAME.rand()", "NAME.rand()"),
    Effect("np.random.default_rng(1)", "noise += NAME.random()", "NAME.random()"),
    Effect("np.random.RandomState(1)", "noise += NAME.randn()", "NAME.rand()"),
    Effect("torch.default_generator", "noise += torch.rand(1).item()", "torch.rand(1).item()"),
    Effect("torch.Generator()", "noise += torch.rand(1, generator=NAME).item()", "NAME.get_state().tolist()"),
]
EFFECTS = [*FILES, *QUEUES, *GENERATORS]

PROGRAM = """
import collections, logging, multiprocessing, os, pathlib, queue, random, socket, sqlite3
import numpy as np, torch

def filled(jobs):
    for number in range(999):
        jobs.put(number)
    return jobs

def database(name, level):
    connection = sqlite3.connect(name, isolation_level=level, check_same_thread=False)
    connection.executescript("pragma synchronous = off; create table seen (row)")
    return connection

def rows(connection):
    return connection.execute("select count(*) from seen").fetchone(), connection.commit(), connection.close()

def logger(name):
    made = logging.Logger(name)
    made.addHandler(logging.FileHandler(name))
    return made

pathlib.Path("source").write_bytes(bytes(range(256)) * 40)
{make}

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        noise = 0.0
{in_dataset}
        return torch.tensor([index / 16, noise]), -100 if self.is_validation and index // 4 == {empty} else index % 3

class Model(torch.nn.Linear):
    def forward(self, x):
        noise = 0.0
{in_model}
        return super().forward(x + noise)

def collate(samples):
    return torch.stack([x for x, _ in samples]), torch.tensor([y for _, y in samples])

model, dataset, losses = Model(2, 3), Rows(), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for dataset.is_validation in (False, True, False):
    for x, y in torch.utils.data.DataLoader(dataset, 4, shuffle=not dataset.is_validation, collate_fn={collate}):
        with torch.set_grad_enabled(not dataset.is_validation):
            loss = torch.nn.functional.cross_entropy(model(x), y)
        losses.append(repr(loss.item()))
        if not dataset.is_validation:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
final = losses, model.weight.tolist(), {tell}
"""


def random_program(number):
    """Each effect comes first in the model of one program, because a guarded replay ends at the first that lasts."""
    draw = random.Random(number)
    in_model = [EFFECTS[number % len(EFFECTS)], *draw.sample(EFFECTS, draw.randrange(3))]
    in_dataset = [draw.choice(group) for group in (FILES, QUEUES, GENERATORS)]

    def code(part, effects, owner):
        return [getattr(effect, part).replace("NAME", f"{owner}_{at}") for at, effect in enumerate(effects)]

    owners = {"model": in_model, "dataset": in_dataset}
    made = [f"{owner}_{at} = {text}" for owner in owners for at, text in enumerate(code("make", owners[owner], owner))]
    return PROGRAM.format(
        make="\n".join(made),
        in_model=textwrap.indent("\n".join(code("use", in_model, "model")), 8 * " "),
        in_dataset=textwrap.indent("\n".join(code("use", in_dataset, "dataset")), 8 * " "),
        tell=", ".join(text for owner in owners for text in code("tell", owners[owner], owner)),
        empty=draw.randrange(4),
        collate=draw.choice(["collate", "None"]),
    )


def effects_of(script, folder):
    """Run the script in a new folder, and return its final values and every file that it leaves."""
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        final = runpy.run_path(str(script))["final"]
        return final, {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("number", range(int(os.environ.get("FIRSTFAULT_TEST_PROGRAMS", len(EFFECTS)))))
def test_a_diagnosis_changes_no_effect_of_the_program(tmp_path, number):
    (script := tmp_path / "program.py").write_text(random_program(number))
    seed()
    unwatched = effects_of(script, tmp_path / "unwatched")
    watched, report = outcome(lambda: effects_of(script, tmp_path / "watched"))
    assert unwatched[0][0].count("nan") == 1
    assert report["fault"] is None
    assert report["findings"], "the NaN was not diagnosed"
    assert watched == unwatched


@pytest.mark.usefixtures("either_path")
def test_a_model_with_no_effects_keeps_its_diagnosis_and_its_capsule(tmp_path):
    report = report_of(lambda: train(Net(), batches(r27=-1.0)), out=tmp_path, on_fault="stop")
    assert (report["fault"]["op"], report["warnings"]) == ("log", [])
    assert [any(folder.iterdir()) for folder in tmp_path.rglob("capsule-*")] == [True]
