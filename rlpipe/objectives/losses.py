"""Loss functions and checks that several algorithms share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlpipe import schema
from rlpipe.errors import DataError, RlpipeError
from rlpipe.policies.profile import Profile

Share = Annotated[float, Field(ge=0, le=1)]

TRANSITION_KEYS = (schema.OBSERVATION, schema.ACTION, schema.NEXT_OBSERVATION, schema.REWARD, schema.TERMINAL)
_REWARD_MASK = (schema.MASK, *schema.REWARD)
MULTI_STEP_KEYS = (*TRANSITION_KEYS, schema.KNOWN, _REWARD_MASK)
"""The keys that a loss over several steps reads."""

Average = Callable[[list[Tensor]], list[Tensor]]
_average: ContextVar[Average] = ContextVar("average", default=list)


@contextmanager
def averaging_with(average: Average) -> Iterator[None]:
    """Tell `divisor` how to average over the ranks of a distributed run."""
    token = _average.set(average)
    try:
        yield
    finally:
        _average.reset(token)


def divisor(statistic: Tensor) -> Tensor:
    """Return a mean or a sum over the batch as a constant to divide a loss by, the same on every rank."""
    return _average.get()([statistic.detach()])[0]


def value_scale(q: Tensor) -> Tensor:
    """Return the mean size of Q, by which an actor's loss is made independent of the rewards' scale."""
    return divisor(q.abs().mean()) + 1e-6


def masked_mean(errors: Tensor, mask: Tensor) -> Tensor:
    return (errors * mask).sum() / divisor(mask.sum())


def td_target(reward: Tensor, terminal: Tensor, next_value: Tensor, discount: float | Tensor) -> Tensor:
    """Return the TD target. Only a terminal stops the bootstrap; a timeout does not."""
    return reward + discount * next_value.masked_fill(terminal, 0)


def goal_target(reached: Tensor, next_value: Tensor, discount: float) -> Tensor:
    """Return the TD target of reaching a goal: 0 at the goal, and -1 for each step before."""
    return (discount * next_value - 1).masked_fill(reached, 0)


class MultiStep(NamedTuple):
    """The parts of a target over several steps, each of the shape (B, 1)."""

    reward: Tensor
    """The discounted sum, up to the first terminal or the episode's end."""
    terminal: Tensor
    steps: Tensor
    """The number of rewards in that sum."""

    @classmethod
    def of(cls, batch: TensorDictBase, discount: float) -> "MultiStep":
        """Read a batch that has `MULTI_STEP_KEYS`, with windows of the rewards and the flags."""
        usable = usable_steps(batch)
        discounts = discount ** torch.arange(usable.shape[1], device=usable.device)[:, None]
        return cls(
            (discounts * batch[schema.REWARD] * usable).sum(1), (batch[schema.TERMINAL] & usable).any(1), usable.sum(1)
        )

    def target(self, last_value: Tensor, discount: float) -> Tensor:
        return td_target(self.reward, self.terminal, last_value, discount**self.steps)


def usable_steps(batch: TensorDictBase) -> Tensor:
    """Tell which steps of (B, n, 1) windows have a TD target and follow no terminal."""
    terminal = batch[schema.TERMINAL]
    after_terminal = terminal.cumsum(1) > terminal.long()
    return batch[_REWARD_MASK][..., None] & (batch[schema.KNOWN] | terminal) & ~after_terminal


def action_mask_at(batch: TensorDictBase, place: int) -> Tensor | None:
    """Return the allowed actions at one place of their window, if the data has them. Past an episode's end, all are."""
    if (masks := batch.get(schema.ACTION_MASK, None)) is None:
        return None
    return masks[:, place] | ~batch[schema.MASK, *schema.ACTION_MASK][:, place, None]


def replay_mean(batch: TensorDictBase, errors: Tensor) -> Tensor:
    """Average (B, 1) errors, with the importance weights of a prioritised batch."""
    weights = batch.get(schema.PRIORITY_WEIGHT, None)
    return (errors if weights is None else weights.reshape(-1, 1) * errors).mean()


def priorities(batch: TensorDictBase, errors: Tensor) -> dict[str, Tensor]:
    """Return the rows' new priorities, if the batch was drawn by priority."""
    return {} if batch.get(schema.PRIORITY_WEIGHT, None) is None else {schema.PRIORITY: errors.detach().flatten()}


def twin_critic_loss(batch: TensorDictBase, q: Tensor, target: Tensor) -> dict[str, Tensor]:
    """Sum the squared errors of the (2, B, 1) values `q`."""
    return {
        "loss_critic": replay_mean(batch, (q - target).square().sum(0)),
        "q_mean": q.mean(),
        **priorities(batch, (q - target).abs().mean(0)),
    }


def expectile_errors(difference: Tensor, expectile: float) -> Tensor:
    return torch.where(difference < 0, 1 - expectile, expectile) * difference.square()


def spread(values: Tensor) -> Tensor:
    """Return the standard deviation over the batch, as a constant to divide by."""
    return divisor((values - divisor(values.mean())).square().mean()).sqrt() + 1e-6


def advantage_weights(advantage: Tensor, beta: float, largest: float) -> Tensor:
    return (beta * advantage.detach()).exp().clamp(max=largest)


class NeedsContinuousActions(DataError):
    """The algorithm cannot take the data's discrete actions."""


def require_continuous_actions(profile: Profile, algorithm: str) -> None:
    if profile.action_count is not None:
        raise NeedsContinuousActions(
            f"{algorithm} needs continuous actions, but these are discrete. "
            "Try algo=discrete_iql, algo=discrete_cql, algo=dqn or algo=bc"
            + ". An empty list as the role categorical makes a table's whole numbers continuous"
            * bool(profile.coding)
        )


def require_discrete_actions(profile: Profile, algorithm: str) -> None:
    if profile.action_count is None:
        advice = (
            "algo=iql, or name the action in data.columns.categorical" if profile.coding else "algo=sac or algo=iql"
        )
        raise DataError(f"{algorithm} needs discrete actions, but these are continuous. Try {advice}")


def refuse_encoder_settings(profile: Profile, algorithm: str) -> None:
    if profile.cameras and profile.encoder and (profile.encoder.name or profile.encoder.kwargs):
        raise RlpipeError(
            f"{algorithm} has a vision network of its own, which algo.* sets. Leave out encoder.name and encoder.kwargs"
        )


class RewardScaling(nn.Module):
    """Stretches rewards so that the best and worst episodes lie `return_span` apart, then scales and shifts them."""

    scale: Tensor

    def __init__(
        self, profile: Profile, *, return_span: float | None = None, scale: float = 1.0, shift: float = 0.0
    ) -> None:
        super().__init__()
        if return_span is not None:
            if not profile.return_span:
                raise DataError(
                    "return scaling needs recorded episodes whose returns differ. Set algo.return_span=null"
                )
            scale *= return_span / (profile.return_span * profile.reward_scale)
        # A buffer, so that it travels with the critic that it was learned with.
        self.register_buffer("scale", torch.tensor(scale))
        self.shift = shift

    def forward(self, reward: Tensor) -> Tensor:
        return reward * self.scale + self.shift
