"""Whether a step could be run again in a forked child."""

import torch

from firstfault._base import linux


def survives_fork() -> bool:
    """A device's context does not, and nor do the threads that autograd starts for each device, used or not."""
    has_context = torch.cuda.is_initialized() or torch.xpu.is_initialized()
    return not has_context and not any(name.startswith("pt_autograd") for name in linux.thread_names())
