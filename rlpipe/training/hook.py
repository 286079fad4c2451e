"""The points at which other code joins a training run."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from tensordict import TensorDictBase
from torch import Tensor

Tensors = dict[str, Tensor]
Trainer: TypeAlias = Any
"""The trainer imports this module, so its class cannot be named here."""

INSIDE_THE_UPDATE = ("before_forward", "after_forward", "after_backward", "before_clip", "before_step", "after_step")


class Hook:
    """Runs your code at fixed points of training. Override the methods that you need.

    Between updates, a hook may do anything. It can read `trainer.step`, `trainer.steps`, `trainer.seed`,
    `trainer.rank` and `trainer.objective`, and call `trainer.stop()`.

    The methods inside the update run once per `Descend` stage, and `stage` is the name of its loss function. They
    return their last argument, or a replacement. Compiled code runs Python only once, so overriding one of them makes
    the run eager, unless the hook is `pure`.
    """

    every: int = 0
    """`measure` and `after_updates` run after every so many updates, and after each phase's last. 0 means the run's
    last alone."""
    pure: bool = False
    """The methods inside the update only compute tensors from tensors: no side effect, no `.item()`."""

    def on_start(self, trainer: Trainer) -> None:
        """Runs before the first update, also in a resumed run."""

    def measure(self, trainer: Trainer) -> Mapping[str, float]:
        """Return values to add to this step's line of metrics."""
        return {}

    def on_metrics(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        """Receives every line of metrics."""

    def after_updates(self, trainer: Trainer) -> None:
        """Runs once this step's metrics are handed out."""

    def on_end(self, trainer: Trainer) -> None:
        """Runs however training ended."""

    def state_dict(self) -> dict[str, Any]:
        """Return what to keep in checkpoints: tensors and plain Python values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""

    def before_forward(self, stage: str, batch: TensorDictBase) -> TensorDictBase:
        return batch

    def after_forward(self, stage: str, losses: Tensors) -> Tensors:
        """Runs under autocast."""
        return losses

    def after_backward(self, stage: str, gradients: Tensors) -> Tensors:
        """Gradients, by parameter name, still carry the fp16 loss scale."""
        return gradients

    def before_clip(self, stage: str, gradients: Tensors) -> Tensors:
        """Gradients are unscaled."""
        return gradients

    def before_step(self, stage: str, gradients: Tensors) -> Tensors:
        """Gradients are unscaled and clipped."""
        return gradients

    def after_step(self, stage: str, metrics: Tensors) -> Tensors:
        """The weights have moved. Scalars added to `metrics` are logged."""
        return metrics


class ClosingHook(Hook):
    """A hook that always runs at the end of training, even if it has already run at that step."""


def acts_inside_the_update(hook: Hook) -> bool:
    return any(getattr(getattr(hook, name), "__func__", None) is not getattr(Hook, name) for name in INSIDE_THE_UPDATE)
