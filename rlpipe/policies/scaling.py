"""The conversions between a policy's raw inputs and outputs and its actor's units."""

import torch
from torch import Tensor, nn

from rlpipe.errors import RlpipeError
from rlpipe.networks.actors import Greedy
from rlpipe.policies.profile import Profile
from rlpipe.torch_private import foreach_copy_


class Scaling(nn.Module):
    """Holds an actor with its data's statistics, its action bounds, and the discrete actions that it may pick."""

    mean: Tensor
    std: Tensor
    action_low: Tensor | None
    action_high: Tensor | None
    action_range: Tensor | None
    nearest_logged: Tensor | None

    def __init__(self, profile: Profile, actor: nn.Module) -> None:
        super().__init__()
        self.actor = actor
        buffers = {
            "mean": profile.observation_mean,
            # A constant column is left unscaled, so that it stays in range if it moves later.
            "std": (profile.observation_std + 1e-3).where(profile.observation_std > 0, 1),
            "action_low": profile.action_low,
            "action_high": profile.action_high,
            "action_range": profile.action_range,
        }
        for name, value in buffers.items():
            self.register_buffer(name, None if value is None else value.to(torch.float32, copy=True))
        self.register_buffer("nearest_logged", None, persistent=False)
        self.logged_actions: list[int] | None = None
        """The actions that it may pick, unless those are all."""
        if profile.action_count and profile.logged_actions is not None:
            self._restrict(sorted({int(action) for action in profile.logged_actions}), profile.action_count)

    def normalize(self, observation: Tensor) -> Tensor:
        return ((observation.float() - self.mean) / self.std).flatten(-self.mean.ndim)

    def from_unit(self, action: Tensor) -> Tensor:
        if self.nearest_logged is not None and not action.is_floating_point():
            return self.nearest_logged[action.long().clamp(0, len(self.nearest_logged) - 1)]
        if self.action_low is None or self.action_high is None:
            return action
        low, high = self.unit_bounds()
        return low.lerp(high, (action.float().unflatten(-1, low.shape) + 1) / 2)

    def unit_bounds(self) -> tuple[Tensor, ...]:
        """Return the values that the actor's -1 and 1 stand for."""
        assert self.action_low is not None and self.action_high is not None
        return (self.action_low, self.action_high) if self.action_range is None else self.action_range.unbind()

    def _restrict(self, logged: list[int], count: int) -> None:
        """Make rlpipe's actors pick their best logged action. Any other actor's pick moves to the nearest one."""
        if not logged or logged[0] < 0 or logged[-1] >= count:
            raise RlpipeError(f"logged_actions must list some of the actions from 0 to {count - 1}")
        if len(logged) == count:
            return
        actions, ids = torch.arange(count), torch.tensor(logged)
        self.logged_actions = logged
        self.nearest_logged = ids[torch.bucketize(2 * actions, ids[:-1] + ids[1:])]
        for module in self.actor.modules():
            if isinstance(module, Greedy):
                module.allowed = self.nearest_logged == actions


def replace_statistics(module: nn.Module, old: Profile, new: Profile) -> None:
    """Give the policies in `module` the normaliser and bounds of `new`, wherever they have taken those of `old`."""
    before, after = (Scaling(profile, nn.Identity()).state_dict() for profile in (old, new))
    for scaling in module.modules():
        for names in (("mean", "std"), ("action_low", "action_high")) if isinstance(scaling, Scaling) else ():
            own = dict(scaling.named_buffers(recurse=False))
            if all(name in own and torch.equal(own[name].cpu(), before[name]) for name in names):
                foreach_copy_([own[name] for name in names], [after[name] for name in names])
