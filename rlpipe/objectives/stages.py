"""The stages in which an objective declares its update. The updater carries them out."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlpipe.errors import RlpipeError
from rlpipe.schema import PRIORITY

Loss = Callable[[TensorDictBase], Tensor | Mapping[str, Tensor]]
Schedule = Callable[[Tensor], Tensor]
"""Maps the share of training that is done, from 0 to 1, to a factor on the learning rate."""

SCHEDULES: dict[str, Schedule] = {
    "constant": torch.ones_like,
    "cosine": lambda progress: (1 + torch.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
}


@dataclass(frozen=True)
class Adam:
    """Optimiser settings. Weight decay is decoupled, as in AdamW. `warmup` counts updates."""

    lr: float
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    schedule: str | Schedule = "constant"
    warmup: int = 0


class Descend:
    """Take a gradient step on a loss, in every `every`-th update.

    Args:
        loss: Maps a batch to a scalar tensor, or to a dict of tensors. Entries whose names start with `loss` are
            summed and minimised, and there must be at least one. Other entries are only logged. All are scalars,
            except for `priority`, which has one value per row for prioritised replay.
        parameters: A module or a parameter. To step several from one forward pass, a mapping from each to its
            optimiser; a parameter that is in two of them belongs to the first.
        optimizer: The settings for a single module or parameter.
        clip: The largest norm of all of this stage's gradients together.
        repeats: The steps in one update, each on rows of its own. Neighbouring stages with the same number take turns.
    """

    def __init__(
        self,
        loss: Loss,
        parameters: nn.Module | nn.Parameter | Mapping[Any, Adam],
        optimizer: Adam | None = None,
        *,
        every: int = 1,
        clip: float | None = None,
        repeats: int = 1,
    ) -> None:
        if isinstance(parameters, nn.Module | nn.Parameter):
            if optimizer is None:
                raise TypeError("Descend needs an optimizer for its parameters")
            parameters = {parameters: optimizer}
        self.loss = loss
        self.groups = dict(parameters)
        self.every = every
        self.clip = clip
        self.repeats = repeats
        self.name: str = getattr(loss, "__name__", "loss")

    def evaluate(self, batch: TensorDictBase) -> dict[str, Tensor]:
        """Call the loss and check its entries. A bare one from `critic_loss` is named `loss_critic`, as in TorchRL."""
        outputs = self.loss(batch)
        if isinstance(outputs, Tensor):
            outputs = {"loss" if self.name == "loss" else f"loss_{self.name.removesuffix('_loss')}": outputs}
        if not hasattr(outputs, "items"):
            raise RlpipeError(f"{self.name} must return a tensor or a dict of tensors, not {type(outputs).__name__}")
        entries = {name: self._checked(name, value, batch) for name, value in outputs.items()}
        if not any(name.startswith("loss") for name in entries):
            raise RlpipeError(f"{self.name} returned {list(entries)}, and none of those names starts with 'loss'")
        return entries

    def _checked(self, name: object, value: object, batch: TensorDictBase) -> Tensor:
        entry = f"{self.name} returned {name!r}"
        if not isinstance(name, str):
            raise RlpipeError(f"{entry} as a name, which must be a string")
        if not isinstance(value, Tensor):
            raise RlpipeError(f"{entry} as {type(value).__name__}. It must be a tensor, so do not call .item() on it")
        if name == PRIORITY:
            if batch.ndim and value.numel() != len(batch):
                raise RlpipeError(f"{entry} with the shape {tuple(value.shape)}. It must have one value per row")
            return value
        if value.numel() != 1:
            raise RlpipeError(f"{entry} with the shape {tuple(value.shape)}. It must be a scalar, so take its mean")
        return value.reshape(()) if value.ndim else value


@dataclass(frozen=True)
class Track:
    """Move `target` towards `source` by the share `tau`, in every `every`-th update, as often as `repeats`."""

    source: nn.Module | Sequence[Tensor]
    target: nn.Module | Sequence[Tensor]
    tau: float
    _: KW_ONLY
    every: int = 1
    repeats: int = 1

    @property
    def sources(self) -> list[Tensor]:
        return _floats(self.source)

    @property
    def targets(self) -> list[Tensor]:
        return _floats(self.target)


Stage = Descend | Track


def _floats(owner: nn.Module | Sequence[Tensor]) -> list[Tensor]:
    tensors = [*owner.parameters(), *owner.buffers()] if isinstance(owner, nn.Module) else owner
    return [tensor for tensor in tensors if tensor.is_floating_point()]
