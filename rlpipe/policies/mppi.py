"""A policy that plans in a latent model at every step, by model-predictive path integral control."""

import math

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor

from rlpipe import schema
from rlpipe.errors import RlpipeError
from rlpipe.networks.actors import with_noise
from rlpipe.networks.world import WorldModel, lower_of_two
from rlpipe.policies.policy import ChunkSpec, Policy, policy_for, resets_in
from rlpipe.policies.profile import Profile

_SMALLEST_STD, _LARGEST_STD = 0.05, 2.0
_MOMENTUM = 0.1


@policy_for(WorldModel)
class PlanningPolicy(Policy):
    """Searches for the best action sequence at each step, starting from the previous step's plan.

    Args:
        plan: If false, the model's own policy acts.
        samples: Random action sequences per iteration. A tenth as many follow the model's policy.
        elites: The best sequences, to which the distribution is refitted.
        temperature: An elite's weight is exp(temperature * (score - best score)).
        uncertainty: The penalty on the spread of the Q functions.
        prior: The penalty on each action's mean squared distance from that of the model's own policy.
    """

    reads_images = True
    acting_names = ("plan", "samples", "iterations", "prior")

    def __init__(
        self,
        profile: Profile,
        actor: WorldModel,
        *,
        plan: bool,
        horizon: int,
        discount: float,
        iterations: int,
        samples: int,
        elites: int,
        temperature: float,
        uncertainty: float,
        prior: float = 0.0,  # earlier releases stored none
    ) -> None:
        super().__init__(profile, actor)
        if not isinstance(plan, bool):
            raise RlpipeError(f"algo.plan={plan} must be true or false")
        for name, count in {"iterations": iterations, "samples": samples}.items():
            if not isinstance(count, int) or count < 1:
                raise RlpipeError(f"algo.{name}={count} must be a whole number from 1")
        if isinstance(prior, bool) or not isinstance(prior, int | float) or not 0 <= prior < math.inf:
            raise RlpipeError(f"algo.prior={prior} must be a number from 0")
        self.acting = {"plan": plan, "horizon": horizon, "discount": discount, "iterations": iterations}
        self.acting |= {"samples": samples, "elites": elites, "temperature": temperature, "uncertainty": uncertainty}
        self.acting |= {"prior": prior} if prior else {}
        self.plans, self.horizon, self.discount, self.iterations = plan, horizon, discount, iterations
        self.samples, self.elites = samples, min(elites, samples)
        self.temperature, self.uncertainty, self.prior = temperature, uncertainty, prior
        obstacle = "it plans by a random search. Add algo.plan=false for the policy that guides that search"
        self.chunk_spec = ChunkSpec(expensive=True, export_obstacle=obstacle if plan else None)

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set(schema.ACTION, self.choose(tensordict, explore=False))

    @torch.no_grad()
    def choose(self, tensordict: TensorDictBase, *, explore: bool) -> Tensor:
        """Return the actions. With `explore`, they get noise with the search's final standard deviation."""
        inputs, batch = self._read_rows(tensordict)
        latent = self.module.actor.encoder(*self.state_and_frames(TensorDict(inputs)[schema.OBSERVATION]))
        if self.plans:
            action, std = self._search(latent, self._first_guess(latent, resets_in(tensordict, len(latent))))
        else:
            action, std = self.module.actor(latent), torch.tensor(_SMALLEST_STD)
        return self.from_unit((with_noise(action, std) if explore else action).reshape(*batch, -1))

    def _first_guess(self, latent: Tensor, resets: Tensor) -> Tensor:
        """Return (horizon, E, A) actions for E environments: the rest of their last plans, or zeros."""
        if self.memory is None or self.memory.shape[1] != len(latent):
            return latent.new_zeros(self.horizon, len(latent), self.module.actor.action_size)
        guess = torch.nn.functional.pad(self.memory[1:], (0, 0, 0, 0, 0, 1))
        return guess.masked_fill(resets.to(guess.device)[:, None], 0)

    def _search(self, latent: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        """Return each environment's next action, and the spread around it. Sequences are (horizon, E, N, A)."""
        guided = self._follow_policy(latent, max(1, self.samples // 10))
        mean = mean[:, :, None]
        std = torch.full_like(mean, _LARGEST_STD)
        for _ in range(self.iterations):
            noise = torch.randn_like(mean.expand(-1, -1, self.samples, -1))
            sequences = torch.cat([(mean + std * noise).clamp(-1, 1), guided], dim=2)
            scores, best = self._score(latent, sequences).nan_to_num().topk(self.elites, dim=1)
            elites = sequences.take_along_dim(best[None, :, :, None], 2)
            weights = (self.temperature * scores).softmax(1)
            fitted = (weights[..., None] * elites).sum(2, keepdim=True)
            variance = (weights[..., None] * (elites - fitted).square()).sum(2, keepdim=True)
            mean, std = fitted.lerp(mean, _MOMENTUM), variance.sqrt().clamp(_SMALLEST_STD, _LARGEST_STD)
        self.memory = mean[:, :, 0]
        return elites[0].take_along_dim(weights.multinomial(1)[..., None], 1)[:, 0], std[0, :, 0]

    def _follow_policy(self, latent: Tensor, count: int) -> Tensor:
        actions, latents = [], latent.repeat_interleave(count, 0)
        for _ in range(self.horizon):
            actions.append(self._noisy_action(latents))
            latents = self.module.actor.step(latents, actions[-1])
        return torch.stack(actions).unflatten(1, (len(latent), count))

    def _score(self, latent: Tensor, sequences: Tensor) -> Tensor:
        """Return (E, N) discounted sums of predicted rewards and a last value, minus the penalty at each step."""
        model, latents = self.module.actor, latent.repeat_interleave(sequences.shape[2], 0)
        total = latents.new_zeros(len(latents), 1)
        for step, action in enumerate(sequences.flatten(1, 2)):
            penalty = self._penalty(model.critic(latents, action)) if self.uncertainty else 0
            if self.prior:  # the model is right only near the data, and a search finds where it is wrong
                penalty += self.prior * (action - model(latents)).square().mean(-1, keepdim=True)
            total += self.discount**step * (model.reward(latents, action) - penalty)
            latents = model.step(latents, action)
        q = model.critic(latents, self._noisy_action(latents))
        total += self.discount**self.horizon * (lower_of_two(q) - self._penalty(q))
        return total.view(sequences.shape[1:3])

    def _penalty(self, q: Tensor) -> Tensor:
        return self.uncertainty * q.std(0)

    def _noisy_action(self, latents: Tensor) -> Tensor:
        return with_noise(self.module.actor(latents), _SMALLEST_STD)
