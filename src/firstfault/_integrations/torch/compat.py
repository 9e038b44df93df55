"""Names the private parts of PyTorch that firstfault uses. `import torch` has loaded them all."""

from __future__ import annotations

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
FunctionBase = torch._C._FunctionBase
OpOverload, OpOverloadPacket = torch._ops.OpOverload, torch._ops.OpOverloadPacket
current_autograd_node = torch._C._current_autograd_node
current_dispatch_mode = _python_dispatch._get_current_dispatch_mode
disable_current_modes = _python_dispatch._disable_current_modes
eval_frame = _torch._C._dynamo.eval_frame
foreach_norm = torch._foreach_norm
functorch_apis, functorch_transforms = apis, eager_transforms
is_functorch_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
next_sequence_number = _torch.autograd._get_sequence_nr
preserve_version_counter = _torch.autograd._unsafe_preserve_version_counter
remove_worker_pids = torch._C._remove_worker_pids
storage_address = _torch._C._storage_address
tensor_module = torch._tensor
tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only


def is_in_backward() -> bool:
    """Return whether autograd's engine is running on this thread."""
    return torch._C._current_graph_task_id() != -1


def survives_fork() -> bool:
    """Return whether a forked child can run a step. It would lack a device's context, and autograd's device threads."""
    has_context = torch.cuda.is_initialized() or torch.xpu.is_initialized()
    return not has_context and not any(name.startswith("pt_autograd") for name in linux.thread_names())
