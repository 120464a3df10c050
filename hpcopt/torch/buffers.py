"""A model's buffers, such as BatchNorm's statistics."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from hpcopt.comm.group import Group
from hpcopt.torch.tensors import broadcast, is_plain


class Buffers:
    """The buffers of the model's state. Those that no rank has changed, such as masks, never travel."""

    def __init__(self, model: Module) -> None:
        self._model = model
        saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
        self.names = [name for name, b in model.named_buffers() if id(b) in saved and is_plain(b)]
        self.agreed: dict[str, Tensor] = {}
        """As they were after the last exchange."""

    def now(self) -> dict[str, Tensor]:
        """A module may have assigned new tensors, or None."""
        found = dict(self._model.named_buffers(remove_duplicate=False)) if self.names else {}
        return {name: found[name].detach() if name in found else torch.empty(0) for name in self.names}

    def remember(self) -> None:
        self.agreed = {name: buffer.clone() for name, buffer in self.now().items()}

    def _changed(self, now: Mapping[str, Tensor], device: torch.device) -> list[bool]:
        flags = [
            (new != old).any() if (new.shape, new.device) == (old.shape, old.device) else torch.tensor(True)
            for new, old in zip(now.values(), self.agreed.values(), strict=True)
        ]
        return list(torch.stack([flag.to(device) for flag in flags]).tolist())  # One wait for a GPU.

    def average(self, ranks: Group, device: torch.device) -> None:
        """Floats become the ranks' mean, and others rank 0's. One whose size differs stays each rank's own."""
        if not self.names or ranks.size == 1:
            return
        now = self.now()
        sizes = [buffer.numel() for buffer in now.values()]
        found = np.reshape(ranks.max([*self._changed(now, device), *sizes, *(-n for n in sizes)]), (3, -1))
        due = {
            name: now[name]
            for name, (moved, most, least) in zip(now, found.T, strict=True)
            if moved and most == -least > 0
        }
        for dtype in sorted({buffer.dtype for buffer in due.values()}, key=str):
            buffers = [buffer for buffer in due.values() if buffer.dtype == dtype]
            flat = torch.cat([buffer.to(device).reshape(-1) for buffer in buffers])
            if dtype.is_floating_point:
                flat = torch.from_numpy(ranks.sum(flat.cpu().double().numpy()) / ranks.size).to(device)
            else:
                broadcast(ranks, flat)
            for buffer, values in zip(buffers, flat.split([b.numel() for b in buffers]), strict=True):
                buffer.copy_(values.view(buffer.shape))
        self.agreed |= {name: buffer.clone() for name, buffer in due.items()}
