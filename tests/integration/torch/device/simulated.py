"""Gives CPU tensors the rules of a GPU that the tests are about: its queue, its graphs and its generators."""

import contextlib
import os
import sys
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from verdicts import outcome

import firstfault
from firstfault import _native
from firstfault._integrations.torch import integration
from firstfault._integrations.torch.hooks import graphs
from firstfault._numeric.device import cuda

OURS = os.path.dirname(firstfault.__file__)
READERS = ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__", "__array__")


def on_reads(monkeypatch, callback):
    """Call back whenever firstfault takes a value to the host, other than from pinned memory."""

    def spy(read, name):
        def spying(*args, **kwargs):
            caller = sys._getframe(1).f_code
            if caller.co_filename.startswith(OURS) and caller.co_filename != cuda.__file__:
                callback(f"{name} in {caller.co_name}")
            return read(*args, **kwargs)

        return spying

    for owner, names in ((torch.Tensor, READERS), (_native, ("scan", "p_norms", "bad_values_in"))):
        for name in names:
            monkeypatch.setattr(owner, name, spy(getattr(owner, name), name))


class Waits:
    """Lists firstfault's waits by step, on the slowest device there can be: one that works only while it is awaited."""

    def __init__(self, monkeypatch):
        self.step, self.all, self.own = None, {}, {}  # `own` has the waits for work of the same step
        self._queued = self._done = 0
        self._record = cuda.record_event
        on_reads(monkeypatch, lambda what: self._wait(what, self._queued + 1, self.step))
        monkeypatch.setattr(cuda, "record_event", self._event)

    def _event(self, device):
        self._queued += 1
        number, step, real = self._queued, self.step, self._record(device)

        def synchronize():
            if real is not None:
                real.synchronize()
            self._wait("an event", number, step)

        return SimpleNamespace(query=lambda: number <= self._done, synchronize=synchronize)

    def _wait(self, what, number, step):
        if number > self._done and self.step is not None:
            for waits in (self.all, self.own) if step == self.step else (self.all,):
                waits.setdefault(self.step, []).append(what)
        self._done = max(self._done, min(number, self._queued))


def _storages(tree):
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Allocations(TorchDispatchMode):
    """Counts the bytes that operations allocate on a device."""

    def __init__(self, device):
        super().__init__()
        self.device, self.bytes = device, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = {storage.data_ptr() for storage in _storages((args, kwargs))}
        result = func(*args, **kwargs or {})
        new = [made for made in _storages(result) if made.data_ptr() not in given and made.device.type == self.device]
        self.bytes += sum(storage.nbytes() for storage in new)
        return result


class _Capture(TorchDispatchMode):
    """Records operations, and takes back their writes at the end, as a real capture runs nothing."""

    def __init__(self):
        super().__init__()
        self.operations, self.before = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for storage in _storages((args, kwargs)):
            self.before.setdefault(storage.data_ptr(), (storage, storage.clone()))
        result = func(*args, **kwargs or {})
        self.operations.append((func, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))))
        return result


def simulate_graphs(monkeypatch):
    """Make `torch.cuda.CUDAGraph` a graph of CPU operations. Returns what firstfault has read during captures."""
    capturing, reads = [], []

    class Graph:
        def capture_begin(self, *_, **__):
            self.capture = _Capture().__enter__()
            capturing.append(self)

        def capture_end(self):
            capturing.pop().capture.__exit__(None, None, None)
            with torch._C.DisableTorchFunction():
                for storage, values in self.capture.before.values():
                    storage.copy_(values)

        def replay(self):
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode():
                for func, args, kwargs, result in self.capture.operations:
                    for static, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                        if isinstance(static, torch.Tensor) and static.data_ptr() != new.data_ptr():
                            static.data.copy_(new)

    outcome(lambda: None)  # which hooks PyTorch's own class, as the stand-in is hooked below
    assert hasattr(torch.cuda.CUDAGraph.capture_begin, "__wrapped__")
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    graphs.install(integration.tapes)
    for name in ("Stream", "stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda.graphs, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: None)
    monkeypatch.setattr(torch.cuda.graph, "default_capture_stream", object())
    monkeypatch.setattr(cuda, "is_capturing", lambda: bool(capturing))
    on_reads(monkeypatch, lambda what: reads.extend([what] * len(capturing)))
    return reads


class Generator:
    """A GPU's generator. Its state is an object that it can share, and seeding it resets cuDNN's RNN dropout."""

    def __init__(self, state=None):
        self.state, self.resets = torch.zeros(16, dtype=torch.uint8) if state is None else state, 0

    def draw(self):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            self.state.numpy()[8] += 1
            return int(self.state.numpy()[8])

    def get_state(self):
        return self.state.clone()

    def set_state(self, state):
        self.state.copy_(state)
        self.resets += 1

    def clone_state(self):
        return Generator(self.state.clone())

    def graphsafe_get_state(self):
        return Generator(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state
