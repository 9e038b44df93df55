"""What threads, forks and several GPUs ask of the checks on a device."""

import collections
import contextlib
import gc
import os
import threading
import weakref

import pytest
import torch
from integration.torch.device.simulated import Generator
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from verdicts import check
from watched import Net, batches, fault_of, finding_of, outcome, table, train

from firstfault._integrations.torch import integration as torch_integration
from firstfault._numeric.device import cuda


def in_thread(function, *args):
    results = []
    (thread := threading.Thread(target=lambda: results.append(function(*args)))).start()
    thread.join()
    return results[0]


@pytest.mark.parametrize("last", ["training", "validation", "another thread"])
def test_a_forked_worker_frees_no_batch_of_its_parents(switch, last, tmp_path):
    """To free pinned memory records a CUDA event, and in a forked child that aborts."""
    parent, resume = os.getpid(), threading.Event()

    def freed():
        if os.getpid() != parent:
            (tmp_path / "freed").touch()

    def moved(data):
        for x, y in data:
            pinned = torch.tensor(x.tolist())  # as a pinned batch does, it has memory of its own
            weakref.finalize(pinned, freed).atexit = False
            yield pinned.double(), y.double()

    def program():
        model, loader = Net().double(), DataLoader(table(16), 8, num_workers=1, multiprocessing_context="fork")
        other = threading.Thread(target=lambda: (train(Net().double(), moved(batches())), trained.set(), resume.wait()))
        if last == "another thread":
            trained = threading.Event()
            other.start()
            trained.wait()
        for _ in range(2):
            train(model, moved(loader))
            with torch.no_grad():
                for x, y in moved(loader) if last == "validation" else ():
                    F.mse_loss(model(x), y).item()
        resume.set()

    assert outcome(program)[1]["verdict"] == "healthy"
    assert not (tmp_path / "freed").exists()


def test_our_own_pinned_memory_is_used_again_and_never_freed(switch, monkeypatch):
    """Neither a forked child nor a process whose device has failed could free it."""
    blocks, start = [], cuda.Download.__init__

    def noted(download, *args):
        start(download, *args)
        blocks.append((download.host.data_ptr(), weakref.ref(download.host.untyped_storage())))

    monkeypatch.setattr(cuda.Download, "__init__", noted)
    monkeypatch.setattr(cuda, "_idle", collections.defaultdict(collections.deque))
    outcome(lambda: train(Net(nn.BatchNorm1d(8)), batches(), epochs=5))
    monkeypatch.undo()
    gc.collect()
    assert all(storage() is not None for _, storage in blocks)
    assert len({address for address, _ in blocks}) < 12 < 100 < len(blocks)


def replica_of(module):
    replica = module._replicate_for_data_parallel()
    replica._modules = {name: replica_of(child) for name, child in module._modules.items()}
    replica._buffers = {name: buffer.clone() for name, buffer in module._buffers.items()}
    for name, parameter in module.named_parameters(recurse=False):
        setattr(replica, name, parameter.clone())
    return replica


class Parallel(nn.Module):
    """Does what DataParallel does with two GPUs: it runs a new replica on a new thread for each."""

    def __init__(self, module):
        super().__init__()
        self.module, self.replicas = module, weakref.WeakSet()

    def forward(self, x):
        replicas = [replica_of(self.module) for _ in range(2)]
        self.replicas.update(replicas)
        run = torch.set_grad_enabled(torch.is_grad_enabled())(lambda replica, part: replica(part))
        return torch.cat([in_thread(run, *pair) for pair in zip(replicas, x.chunk(2), strict=True)])


def test_the_replicas_of_data_parallel_are_freed(switch):
    def program():
        model = train(Parallel(Net(nn.BatchNorm1d(8))), batches())
        with torch.no_grad():
            model(batches()[0][0])
        return len(model.replicas)

    gc.disable()  # a replica holds a copy of the weights, which cannot wait for a collection
    try:
        alive, report = outcome(program)
    finally:
        gc.enable()
    assert (alive, report["verdict"], report["coverage"]["steps"]) == (0, "healthy", 8)


def test_the_models_of_threads_that_have_ended_are_freed(switch):
    def program():
        alive = weakref.WeakSet()

        def work():
            alive.add(model := models.pop())
            model(batches()[0][0])

        models = [Net(nn.BatchNorm1d(8)) for _ in range(20)]
        while models:
            in_thread(work)
        gc.collect()
        return len(alive)

    assert outcome(program)[0] <= 1


@pytest.mark.skipif(torch.cuda.device_count() < 1, reason="needs CUDA")
def test_data_parallel_on_cuda():
    def program(data):
        model = nn.DataParallel(Net(nn.BatchNorm1d(8)).cuda(), device_ids=[0, torch.cuda.device_count() - 1])
        train(model, [(x, y.cuda()) for x, y in data])

    assert outcome(lambda: program(batches()))[1]["verdict"] == "healthy"
    check(fault_of(lambda: program(batches(r27=-1.0))), op="log", step=3)


@pytest.fixture
def gpus(switch, monkeypatch):
    """The generators of two GPUs. The program has not used a third, which must not be asked for anything."""
    made = [Generator(), Generator()]
    outcome(lambda: None)
    known = torch_integration.tapes.generators
    before = list(known.others)
    monkeypatch.setattr(cuda, "device_count", lambda: 3)
    monkeypatch.setattr(cuda, "is_in_use", lambda index: index < 2)
    monkeypatch.setattr(cuda, "generator_of", lambda index: contextlib.nullcontext(made[index]))
    monkeypatch.setattr(known, "_has_cuda", False)
    yield made
    known.others[:] = before


class Drawing(nn.Module):
    def __init__(self, generator):
        super().__init__()
        self.draw = lambda: generator.draw()

    def forward(self, x):
        return x + torch.zeros(()).div(self.draw() - 4)


def test_a_replay_has_the_random_state_of_the_second_gpu(gpus):
    fault = fault_of(lambda: train(Net(Drawing(gpus[1])), batches()))
    check(fault, op="div", step=3, confidence="reproduced")


def test_a_replay_leaves_a_gpus_generator_as_it_was(gpus):
    state = gpus[0].state

    def program():
        model = train(Net(Drawing(gpus[0])), batches()[:3])
        with torch.no_grad():
            model(batches()[0][0]).argmax().item()

    check(finding_of(program), op="div")
    assert (gpus[0].state is state, int(state[8]), gpus[0].resets) == (True, 4, 0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_diagnosis_does_not_reseed_rnn_dropout_on_cuda():
    class Recurrent(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0]

    def program():
        model, probe = Net(Recurrent(8, 8, 2, dropout=0.5)).cuda(), Net().cuda()
        data = [(x.cuda(), y.cuda()) for x, y in batches()]
        train(model, data)
        with torch.no_grad():
            probe(-data[0][0]).argmax().item()
        return train(model, data).head.weight.tolist()

    torch.manual_seed(0)
    plain = program()
    watched, report = outcome(program)
    assert (report["verdict"], watched) == ("suspect", plain)
