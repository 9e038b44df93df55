"""A program that looks at PyTorch in ways that a hook could disturb, and prints what it sees as JSON.

Each observation is made between two training steps. Arguments select observations by name.
"""

import asyncio
import concurrent.futures
import copy
import cProfile
import gc
import inspect
import io
import json
import os
import pickle
import pstats
import signal
import sys
import threading
import traceback
import warnings
import weakref

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

OBSERVATIONS = {}


def observation(function):
    OBSERVATIONS[function.__name__] = function
    return function


def arithmetic(x):
    """A function, a method, operators of each kind, a property, and indexing that reads and writes."""
    y = torch.tanh(x @ x.T).exp() + 1
    y[0] = 2 - y[1]
    y *= 2
    return functional.softmax(-(y[:, :2] ** 2) / 30, dim=0) * (y > 0).sum()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        return torch.relu(self.linear(x))[:, :2].sum(1) * 2


def descend(model, steps=3, generator=None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(torch.randn(4, 3, generator=generator)) - 1).square().mean().backward()
        optimizer.step()
    return [parameter.tolist() for parameter in model.parameters()]


def raised(call):
    try:
        call()
    except Exception as error:
        frames = [(frame.name, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        return [type(error).__name__, str(error), frames, repr(error.__context__)]
    return None


@observation
def the_places_of_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        functional.mse_loss(torch.ones(4), torch.ones(4, 1))
        functional.softmax(torch.ones(2, 2))
        torch.tensor(torch.ones(2))
        torch.ones(1).std()
        _ = (torch.ones(2, requires_grad=True) * 2).grad
        nn.MSELoss()(torch.ones(4), torch.ones(4, 1))
    return [(warning.filename, warning.lineno, str(warning.message)) for warning in caught]


@observation
def exceptions_and_their_tracebacks():
    x = torch.ones(2, 3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        calls = [lambda: x @ x, lambda: x[5], lambda: x + "a", lambda: torch.sum(x, dims=1), x.item, lambda: bool(x)]
        calls += [lambda: x.__setitem__(9, 0), lambda: x.__delitem__(0), lambda: setattr(x, "grad", 1), x[0, :1].std]
        calls += [lambda: functional.cross_entropy(x, torch.tensor([7, 7])), lambda: x.sum().backward(), torch.add]
        return [raised(call) for call in calls]


@observation
def what_functions_say_of_themselves():
    tensor = torch.Tensor
    functions = [torch.add, torch.zeros, tensor.add, tensor.__add__, tensor.__getitem__, tensor.__rsub__, tensor.split]
    functions += [functional.linear, functional.relu, torch.linalg.norm, torch.fft.fft, torch.special.erf]
    described = [(type(f).__name__, f.__name__, f.__qualname__, f.__doc__, inspect.isbuiltin(f)) for f in functions]
    return [described, [torch.overrides.resolve_name(f) for f in functions], sorted(vars(torch.ones(1)))]


TABLE = {torch.add: "add", torch.Tensor.mul: "mul", functional.linear: "linear", torch.Tensor.T.__get__: "T"}


@observation
def functions_as_keys():
    x = torch.ones(1)
    found = [TABLE.get(key) for key in (torch.add, torch.Tensor.mul, functional.linear, torch.Tensor.T.__get__)]
    distinct = len({f for f in vars(torch).values() if inspect.isbuiltin(f)})
    return [found, distinct, torch.sin == torch.cos, x.sin == x.cos, x.sin == x.sin, torch.abs == torch.absolute]


@observation
def operators_with_other_types():
    class Reflecting:
        def __radd__(self, _other):
            return "radd"

        def __rmatmul__(self, _other):
            return "rmatmul"

        def __gt__(self, _other):
            return "gt"

    x, other = torch.arange(3.0), Reflecting()
    mixed = [
        (np.ones(3) * 2 + x.numpy()).tolist(),
        (x * np.float32(2)).tolist(),
        (2**x).tolist(),
        (7 // (x + 1)).tolist(),
    ]
    converted = [[5, 6, 7][torch.tensor(1)], f"{x[1]:.2f}", 2.0 in x, [float(value) for value in reversed(x)], len(x)]
    return [x + other, x @ other, x < other, x == "a", mixed, converted, [1, 2] * torch.tensor(2)]


@observation
def methods_that_the_program_replaces():
    calls, x = [], torch.ones(2)
    for name in ("__add__", "__getitem__", "__truediv__", "exp"):
        original, is_own = getattr(torch.Tensor, name), name in vars(torch.Tensor)

        def counted(*args, name=name, original=original):
            calls.append(name)
            return original(*args)

        setattr(torch.Tensor, name, counted)
        calls.append(((x + 1)[0] / 2).exp().item())
        setattr(torch.Tensor, name, original) if is_own else delattr(torch.Tensor, name)
    return [calls, arithmetic(torch.ones(3, 3)).tolist()]


@observation
def a_subclass_with_its_own_operators():
    class Odd(torch.Tensor):
        def __add__(self, other):
            return super().__sub__(other)

        def __radd__(self, _other):
            return torch.zeros(1)

        def __getitem__(self, index):
            return super().__getitem__(index) * 10

    odd = torch.arange(3.0).as_subclass(Odd)
    return [repr(result) for result in (odd + 1, torch.ones(3) + odd, odd[1], odd * 2, list(odd), odd.split(2))]


@observation
def a_subclass_with_torch_function():
    seen = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(torch.overrides.resolve_name(func))
            return super().__torch_function__(func, types, args, kwargs)

    model = Block()
    loss = arithmetic(torch.randn(3, 3).as_subclass(Logged)).sum() + model(torch.ones(2, 3).as_subclass(Logged)).sum()
    return [list(seen), type(loss).__name__, loss.item()]


@observation
def a_wrapper_subclass_with_torch_dispatch():
    seen = []

    class Wrapped(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        def __new__(cls, inner):
            wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
            wrapper.inner = inner
            return wrapper

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            seen.append(str(func))
            result = func(*tree_map_only(cls, lambda wrapper: wrapper.inner, args), **kwargs or {})
            return tree_map_only(torch.Tensor, cls, result)

    return [arithmetic(Wrapped(torch.randn(3, 3))).inner.tolist(), seen]


@observation
def a_type_that_is_no_tensor():
    class Duck:
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return [func.__name__, func is torch.add, len(args), sorted(kwargs or {})]

    return [torch.add(Duck(), 1, alpha=2), torch.ones(1) * Duck(), functional.relu(Duck()), torch.cat([Duck()])]


@observation
def a_function_mode():
    seen = []

    class Logging(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(torch.overrides.resolve_name(func))
            return (torch.sin if func is torch.tanh else func)(*args, **kwargs or {})

    with Logging():
        result = arithmetic(torch.randn(3, 3))
    return [seen, result.tolist(), torch._C._len_torch_function_stack(), torch.overrides.has_torch_function((result,))]


@observation
def a_dispatch_mode_around_training():
    seen = []

    class Logging(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **kwargs or {})

    model = Block()
    with Logging():
        arithmetic(torch.randn(3, 3))
        weights = descend(model)
    return [seen, weights]


@observation
def a_default_device():
    torch.set_default_device("meta")
    devices = [str(arithmetic(torch.randn(3, 3)).device), str(Block()(torch.ones(1, 3)).device)]
    torch.set_default_device("cpu")
    weights = descend(Block())
    torch.set_default_device(None)
    with torch.device("meta"):
        devices += [str(torch.zeros(1).device), str(torch.arange(3, device="cpu").device)]
    return [devices, weights, str(torch.ones(1).device)]


@observation
def fake_tensors():
    with torch._subclasses.FakeTensorMode():
        model = Block()
        model(torch.randn(4, 3)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return repr(arithmetic(torch.randn(3, 3)))


@observation
def graphs_of_dynamo():
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph.code)
        return graph

    def broken(x):
        y = x.sin()[0]
        return y * 2 if y.sum() > 0 else 3 - y

    whole = torch.compile(arithmetic, backend=backend, fullgraph=True)
    results = [whole(torch.randn(3, 3)).tolist() for _ in range(3)]
    results += [torch.compile(broken, backend=backend)(sign * torch.ones(2, 2)).tolist() for sign in (1, -1)]
    results += [torch.compile(torch.sin, backend=backend)(torch.ones(1)).tolist()]
    return [results, descend(torch.compile(Block(), backend="aot_eager", fullgraph=True)), graphs]


@observation
def constructors_that_python_has_specialised():
    class Halved:
        def __init__(self, values):
            self.values = values / 2

    return [Halved(torch.full((1,), count)).values.item() for count in range(100)]


@observation
def torchscript():
    if not hasattr(torch.jit, "script"):
        return "this PyTorch has no TorchScript"
    x = torch.randn(3, 3)
    scripted, traced = torch.jit.script(arithmetic), torch.jit.trace(arithmetic, x)
    module, saved = torch.jit.script(Block()), io.BytesIO()
    torch.jit.save(module, saved)
    saved.seek(0)
    codes = [scripted.code, traced.code, module.code, torch.jit.trace(Block(), x).code]
    return [codes, scripted(x).tolist(), traced(x).tolist(), descend(torch.jit.load(saved))]


@observation
def graphs_of_fx():
    from torch.fx.experimental.proxy_tensor import make_fx

    traced = torch.fx.symbolic_trace(Block())
    lowered = [make_fx(arithmetic, tracing_mode=mode)(torch.ones(3, 3)).code for mode in ("real", "symbolic")]
    return [traced.code, lowered, descend(traced)]


@observation
def exported_graphs():
    shapes = [{0: torch.export.Dim("batch")}]
    programs = [
        torch.export.export(Block(), (torch.ones(4, 3),), dynamic_shapes=shapes, strict=s) for s in (False, True)
    ]
    return [(program.graph_module.code, descend(program.module())) for program in programs]


@observation
def function_transforms():
    x, func = torch.randn(3, 3), torch.func
    results = [func.vmap(func.grad(lambda x: arithmetic(x)[0, 0]))(torch.randn(2, 3, 3)), func.jacfwd(arithmetic)(x)]
    results += [func.hessian(lambda x: x.sin().prod())(x[0]), func.functionalize(arithmetic)(x)]
    results += [torch.autograd.functional.jacobian(arithmetic, x, vectorize=True)]
    with torch.autograd.forward_ad.dual_level():
        results += torch.autograd.forward_ad.unpack_dual(arithmetic(torch.autograd.forward_ad.make_dual(x, x + 1)))
    return [result.tolist() for result in results]


@observation
def hooks_and_recomputation_inside_backward():
    x, packed = torch.randn(3, 3, requires_grad=True), []
    x.register_hook(lambda gradient: gradient.clamp(-1, 1)[:] * 2)
    for is_reentrant in (False, True):
        checkpoint(arithmetic, x, use_reentrant=is_reentrant)[0, 0].backward()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t.shape) or t.clone(), lambda t: t + 0):
        (slope,) = torch.autograd.grad(arithmetic(x)[0, 0], x, create_graph=True)
        slope.square().sum().backward()
    return [x.grad.tolist(), packed]


@observation
def threads():
    models = [Block() for _ in range(4)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        weights = list(pool.map(lambda model: descend(model, 30, torch.Generator().manual_seed(0)), models))
        results = list(pool.map(arithmetic, torch.randn(200, 3, 3)))
    sys.setswitchinterval(interval)
    for index in range(50):
        thread = threading.Thread(target=lambda index=index: results.append(results[index] * 2))
        thread.start()
        thread.join()
    return [weights, torch.stack(results).sum(0).tolist()]


@observation
def forks_while_another_thread_computes():
    done, x, statuses = threading.Event(), torch.ones(3, 3), []

    def spin():
        while not done.is_set():
            x.neg()[0].add(1)

    thread = threading.Thread(target=spin)
    thread.start()
    for _ in range(5):
        if (pid := os.fork()) == 0:
            signal.alarm(60)
            os._exit(int(arithmetic(x).sum().round()))
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    done.set()
    thread.join()
    return statuses


@observation
def pickles_and_copies():
    model, saved = Block(), io.BytesIO()
    descend(model)
    torch.save(model, saved)
    saved.seek(0)
    functions = [
        torch.add,
        torch.Tensor.add,
        torch.Tensor.__getitem__,
        functional.linear,
        functional.relu,
        torch.fft.fft,
    ]
    pickles = [(pickle.dumps(f).hex(), pickle.loads(pickle.dumps(f)) is f, copy.deepcopy(f) is f) for f in functions]
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), torch.load(saved, weights_only=False)]
    return [pickles, [descend(copied) for copied in copies], sorted(vars(model)), sorted(vars(model.linear.weight))]


@observation
def the_profiler_of_pytorch():
    model = Block()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    descend(model, optimizer=optimizer)  # a few weights are read at the first step
    with torch.profiler.profile(with_stack=True, record_shapes=True) as profile:
        arithmetic(torch.randn(3, 3))
        descend(model, optimizer=optimizer)
    return sorted((event.key, event.count) for event in profile.key_averages() if event.key.startswith("aten::"))


@observation
def the_profiler_of_python():
    x = torch.randn(3, 3)
    with cProfile.Profile() as profile:
        for _ in range(3):
            arithmetic(x)
    return sorted((name, counts[0]) for (_, _, name), counts in pstats.Stats(profile).stats.items())


@observation
def a_tracer_as_a_debugger_has():
    events, x = [], torch.randn(3, 3)

    def trace(frame, event, _argument):
        events.append((frame.f_code.co_name, frame.f_lineno, event, sorted(frame.f_locals)))
        return trace

    sys.settrace(trace)
    arithmetic(x)
    sys.settrace(None)
    return events


@observation
def generators_and_coroutines():
    def chain(x):
        while True:
            with torch.no_grad():
                x = x.cos()
            x = x + (yield x)

    async def learn(model):
        for _ in range(3):
            loss = model(torch.ones(2, 3)).sum()
            await asyncio.sleep(0)
            loss.backward()
        return model.linear.weight.grad.tolist()

    async def together():
        return await asyncio.gather(learn(Block()), learn(Block()))

    first, second = chain(torch.ones(2)), chain(torch.zeros(2))
    value = next(first) + next(second)
    for _ in range(5):
        value = first.send(second.send(value))
    return [value.tolist(), asyncio.run(together())]


@observation
def arguments_that_call_pytorch_as_they_are_read():
    class Position:
        def __index__(self):
            reads.append(1)
            return int(torch.ones(2).sum()) - 1

    class Finalised:
        def __del__(self):
            reads.append(arithmetic(torch.ones(3, 3)).sum().item())

    reads, x = [], torch.arange(4.0)
    results = [x[Position()], x[Position() :], x.clone().apply_(lambda value: torch.tensor(value).exp().item())]
    holder = x * 2
    holder.attachment = Finalised()
    del holder
    return [[result.tolist() for result in results], reads]


@observation
def the_lifetimes_of_results():
    gc.disable()
    x = torch.randn(3, 3, requires_grad=True)
    middle = x.exp()
    result = middle[0].sum()
    references = [weakref.ref(middle), weakref.ref(result)]
    result.backward()
    del middle, result
    alive = [reference() is not None for reference in references]
    gc.enable()
    return alive


@observation
def swapped_and_resized_tensors():
    first, second = torch.ones(2) * 2, torch.zeros(3) + 1
    total = first.sum() + second.sum()
    torch.utils.swap_tensors(first, second)
    grown = torch.ones(2)
    torch.mul(first, 2, out=grown.resize_(0))
    grown.data = grown.double()
    emptied = grown.exp()
    after = emptied + 1
    emptied.untyped_storage().resize_(0)
    return [first.tolist(), second.tolist(), total.item(), after.tolist(), grown._version, descend(Block())]


@observation
def the_fast_path_of_attention():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    with torch.no_grad(), torch.profiler.profile() as profile:
        results = [layer(x), layer.forward(x), layer.self_attn.forward(x, x, x)[0]]
    fused = [event.name for event in profile.events() if "_native_multi" in event.name or "_layer_fwd" in event.name]
    return [fused, [result.tolist() for result in results]]


@observation
def unusual_tensors():
    with torch.inference_mode():
        frozen = arithmetic(torch.ones(3, 3))
    nested = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged)
    results = [frozen * 2, (nested * 2).sin().values(), (torch.eye(3).to_sparse_csr() @ torch.ones(3, 1)).to_dense()]
    results += [torch.ones(2, dtype=torch.cfloat).conj().imag, torch.ones(2).to(torch.float8_e4m3fn).float()]
    results += [torch.empty(0, 3).sum(0), torch.ones(2, 2).to_mkldnn().to_dense(), torch.ones(1).expand(1 << 40)[:2]]
    return [result.tolist() for result in results]


@observation
def a_stack_that_overflows():
    def recurse(x):
        return recurse(x.neg()[:] + 1)

    return [raised(lambda: recurse(torch.ones(1)))[0], descend(Block())]


if __name__ == "__main__":
    trained, results = Block(), {}
    for name in sys.argv[1:] or OBSERVATIONS:
        print(name, file=sys.stderr)
        torch.manual_seed(0)
        descend(trained)
        results[name] = OBSERVATIONS[name]()
    descend(trained)
    print(json.dumps(results))
