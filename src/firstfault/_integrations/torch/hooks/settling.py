"""Where checks that were put off for a device must be made."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch.nn import Module
from torch.optim import Optimizer

from firstfault._integrations.torch.hooks.wrapping import replace, settled

if TYPE_CHECKING:
    from firstfault._integrations.torch.adapter import Adapter


def install(adapter: Adapter) -> None:
    for owner, names in (
        (Module, "state_dict load_state_dict _apply"),
        (Optimizer, "state_dict load_state_dict"),
        (torch, "save"),
        (torch.utils, "swap_tensors"),
        (torch.cuda, "empty_cache"),  # a check holds its model, which the program may just have deleted
    ):
        for name in names.split():
            replace(owner, name, settled)
