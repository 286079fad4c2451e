"""Score a policy over seeded episodes, in one environment or in several."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import ExplorationType, set_exploration_type

from rlpipe.envs.make import EnvSpec, simulator_versions
from rlpipe.envs.multi_agent import MAIN, AgentMapping, MultiAgentRunner
from rlpipe.envs.rollout_runner import Outcome, RolloutRunner
from rlpipe.errors import RlpipeError


@contextmanager
def evaluating(module: torch.nn.Module, device: torch.device, seed: int) -> Iterator[None]:
    """Put `module` in its greedy mode, with random numbers that leave the caller's as they were."""
    with ExitStack() as stack:
        stack.callback(module.train, module.training)
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(torch.no_grad())
        stack.enter_context(set_exploration_type(ExplorationType.DETERMINISTIC))
        module.eval()
        torch.manual_seed(seed)
        yield


class Evaluator:
    """Episode i always has the same start, whatever the batch size. Evaluating draws on no RNG of the caller's.

    Args:
        episodes: The number to play in each environment.
        steps: In place of that, play whole episodes until they add up to this many steps.
    """

    def __init__(
        self,
        specs: Sequence[EnvSpec | AgentMapping],
        *,
        episodes: int,
        batch_size: int,
        seed: int,
        steps: int | None = None,
        epsilon: float = 0.0,
        max_steps: int | None = None,
        reference_returns: Sequence[float] | None = None,
        video: bool = False,
    ) -> None:
        self.seeds = np.random.SeedSequence(seed).generate_state(steps or episodes).tolist()
        self.steps = steps or float("inf")
        self.reference_returns = reference_returns
        copies = min(batch_size, len(self.seeds))
        options: dict[str, Any] = {"copies": copies, "max_steps": max_steps, "epsilon": epsilon, "video": video}
        self.arenas = [
            MultiAgentRunner(spec, **options) if isinstance(spec, AgentMapping) else RolloutRunner(spec, **options)
            for spec in specs
        ]

    def __call__(self, policy: TensorDictModuleBase, device: torch.device, video: Path | None = None) -> dict[str, Any]:
        """Run the episodes greedily, and film the first. With several environments, `envs` has each one's results."""
        videos = self.videos(video) if video else {}
        outcomes = {arena.name: self._play(arena, policy, device, videos.get(arena.name)) for arena in self.arenas}
        results = self._summarise([outcome for each in outcomes.values() for outcome in each])
        if len(outcomes) > 1:
            results["envs"] = {name: self._summarise(each) for name, each in outcomes.items()}
        return results

    def videos(self, video: Path) -> dict[str, Path]:
        """Return the file of each environment that can be filmed. Where there are several, it bears their name."""
        names = {arena.name: re.sub(r"[^\w.-]", "_", arena.name) for arena in self.arenas if arena.can_film}
        several = len(self.arenas) > 1
        return {name: video.with_stem(f"{video.stem}-{names[name]}") if several else video for name in names}

    def versions(self) -> dict[str, str]:
        return {name: number for arena in self.arenas for name, number in simulator_versions(arena.envs[0]).items()}

    def require_fit(self, policy: TensorDictModuleBase) -> None:
        for arena in self.arenas:
            arena.require_fit(policy)

    def close(self) -> None:
        for arena in self.arenas:
            arena.close()

    def _play(
        self, arena: RolloutRunner, policy: TensorDictModuleBase, device: torch.device, video: Path | None
    ) -> list[Outcome]:
        outcomes: list[Outcome] = []
        steps = 0
        with evaluating(policy, device, self.seeds[0]):
            for first in range(0, len(self.seeds), len(arena.envs)):
                seeds = self.seeds[first : first + len(arena.envs)]
                for outcome in arena.play(policy, device, seeds, None if first else video):
                    outcomes.append(outcome)
                    if (steps := steps + outcome.length) >= self.steps:
                        return outcomes
        return outcomes

    def _summarise(self, outcomes: list[Outcome]) -> dict[str, Any]:
        """Among several agents, `policies` has each policy's results per agent, and the rest are `main`'s."""
        if names := dict.fromkeys(name for outcome in outcomes for name in outcome.agents):
            played = {name: [own for each in outcomes for own in each.agents.get(name, ())] for name in names}
            policies = {name: self._summarise(own) for name, own in played.items()}
            if MAIN not in policies:
                raise RlpipeError(f"no agent that {MAIN} plays took part in any episode. Change eval.mapping")
            return policies[MAIN] | {"episodes": len(outcomes), "policies": policies}
        returns = np.array([outcome.reward for outcome in outcomes])
        results = {
            "episodes": len(outcomes),
            "return_mean": float(returns.mean()),
            "return_std": float(returns.std()),
            "max_reward_mean": float(np.mean([outcome.best_reward for outcome in outcomes])),
            "length_mean": float(np.mean([outcome.length for outcome in outcomes])),
        }
        if self.reference_returns is not None:
            low, high = self.reference_returns
            results["normalized_score"] = 100 * (results["return_mean"] - low) / (high - low)
        for event in dict.fromkeys(event for outcome in outcomes for event in outcome.events):
            results[f"{event}_rate"] = float(np.mean([outcome.events.get(event, False) for outcome in outcomes]))
        return results
