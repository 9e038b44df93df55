"""Names the private parts of PyTorch that firstfault uses. `import torch` has loaded them all."""

from __future__ import annotations

import inspect
from types import MethodType, ModuleType
from typing import Any

import torch
from torch._functorch import apis, eager_transforms
from torch.utils import _python_dispatch, _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.data._utils import collate as collate
from torch.utils.data._utils import fetch as fetch
from torch.utils.data._utils import signal_handling as signal_handling
from torch.utils.data._utils import worker as worker

from firstfault._base import linux

_torch: Any = torch  # its type stubs leave out most of these

DisableTorchFunction = torch._C.DisableTorchFunction
DisableTorchDispatch = torch._C._DisableTorchDispatch
EngineBase = _torch._C._ImperativeEngine
FunctionBase = torch._C._FunctionBase
OpOverload, OpOverloadPacket = torch._ops.OpOverload, torch._ops.OpOverloadPacket
TensorBase = torch._C.TensorBase
current_autograd_node = torch._C._current_autograd_node
current_dispatch_mode = _python_dispatch._get_current_dispatch_mode
disable_current_modes = _python_dispatch._disable_current_modes
eval_frame = _torch._C._dynamo.eval_frame
flatten_dense_tensors = _torch._C._nn.flatten_dense_tensors
foreach_norm = torch._foreach_norm
functorch_apis, functorch_transforms = apis, eager_transforms
is_functorch_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
next_sequence_number = _torch.autograd._get_sequence_nr
preserve_version_counter = _torch.autograd._unsafe_preserve_version_counter
pin_memory = _torch.utils.data._utils.pin_memory.pin_memory
remove_worker_pids = torch._C._remove_worker_pids
storage_address = _torch._C._storage_address
tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only
variable_functions = _torch._C._VariableFunctions


def function_modules() -> list[ModuleType]:
    """Return the native modules behind `torch.nn.functional`, `torch.linalg` and their like."""
    names = ("_nn", "_linalg", "_special", "_fft", "_sparse", "_nested")
    return [getattr(torch._C, name) for name in names if hasattr(torch._C, name)]


def callable_classes() -> list[type]:
    """Return the classes of operators and of TorchScript's functions, which the newest PyTorch lacks."""
    scripted = [getattr(torch._C, name) for name in ("ScriptFunction", "ScriptMethod") if hasattr(torch._C, name)]
    return [OpOverload, OpOverloadPacket, *scripted]


def is_tracing() -> bool:
    """Return whether this thread is inside a transform or a tracer, whose tensors mean nothing outside it."""
    core, keys = _torch._C, _torch._C._TorchDispatchModeKey
    in_transform = core._are_functorch_transforms_active() or core._dispatch_tls_is_dispatch_key_included("VmapMode")
    return bool(in_transform or any(map(core._get_dispatch_mode, (keys.FAKE, keys.PROXY, keys.FUNCTIONAL))))


def is_in_backward() -> bool:
    """Return whether autograd's engine is running on this thread."""
    return torch._C._current_graph_task_id() != -1


def survives_fork() -> bool:
    """Return whether a forked child can run a step. It would lack a device's context, and autograd's device threads."""
    has_context = torch.cuda.is_initialized() or torch.xpu.is_initialized()
    return not has_context and not any(name.startswith("pt_autograd") for name in linux.thread_names())


def forward_without_graph(module: torch.nn.Module) -> Any:
    """Return the `forward` that `torch.cuda.make_graphed_callables` has replaced on this module, if it has."""
    forward = vars(module).get("forward")
    if not inspect.isfunction(forward) or forward.__module__ != "torch.cuda.graphs":
        return None
    known = inspect.getclosurevars(forward).nonlocals
    original: Any = known.get("orig_fwd", known.get("orig_call"))  # newer versions keep a method without its module
    return MethodType(original, module) if known.get("orig_bound_to_func") else original


def move_inputs(values: Any, device: torch.device) -> Any:
    """Move the tensors in a structure to a device, with the function that DDP and FSDP use."""
    from torch.distributed.utils import _recursive_to

    return _recursive_to(values, device, False)[0]


def cast_inputs(dtype: torch.dtype | None, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Cast the floating-point tensors among a call's arguments, with the function that DDP and FSDP1 use."""
    from torch.distributed.utils import _cast_forward_inputs

    (both,), _ = _cast_forward_inputs(dtype, (args, kwargs))  # a keyword of the call's may be named `dtype`
    return both[0], both[1]


def shard_offsets(tensor: Any) -> tuple[int, ...]:
    """Return where this rank's shard begins in each dimension of a DTensor."""
    from torch.distributed.checkpoint.planner_helpers import _create_chunk_from_dtensor

    return tuple(_create_chunk_from_dtensor(tensor).offsets)


def subgroups() -> list[list[int]]:
    """Return the ranks of each process group that this rank is in, except those that have every rank."""
    groups = {tuple(ranks) for ranks in list(_torch.distributed.distributed_c10d._world.pg_group_ranks.values())}
    world = max(map(len, groups), default=0)
    return sorted(list(ranks) for ranks in groups if 1 < len(ranks) < world)


def flight_recorder_dumps() -> list[bytes]:
    """Return the pickles of this process's flight recorders, without stacks. NCCL has its own, and gloo the other."""
    c10d = _torch._C._distributed_c10d
    names = ("_dump_nccl_trace", "_dump_fr_trace")
    return [getattr(c10d, name)(includeStackTraces=False) for name in names if hasattr(c10d, name)]
