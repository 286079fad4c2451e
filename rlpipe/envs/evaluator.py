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
from rlpipe.envs.rollout_runner import EpisodeStats, RolloutRunner
from rlpipe.errors import RlpipeError


@contextmanager
def evaluating(module: torch.nn.Module, device: torch.device, seed: int) -> Iterator[None]:
    """Make `module` act greedily, under a seeded random state that leaves the caller's unchanged."""
    with ExitStack() as stack:
        stack.callback(module.train, module.training)
        gpus, kind = ([], "cuda") if device.type == "cpu" else ([device], device.type)
        stack.enter_context(torch.random.fork_rng(gpus, device_type=kind))
        stack.enter_context(torch.no_grad())
        stack.enter_context(set_exploration_type(ExplorationType.DETERMINISTIC))
        module.eval()
        torch.manual_seed(seed)
        yield


@contextmanager
def _delayed(policy: Any, steps: int) -> Iterator[None]:
    with ExitStack() as stack:
        if steps:
            if not hasattr(policy, "simulate_delay"):
                raise RlpipeError(
                    "eval.delay needs a policy that plans chunks of actions, as flow, act and diffusion do"
                )
            policy.simulate_delay(steps)
            stack.callback(policy.simulate_delay, 0)
        yield


class Evaluator:
    """Scores policies. Episode i always has the same start, whatever the batch size.

    Args:
        episodes: The number to run in each environment.
        steps: If given, run whole episodes until they add up to this many steps.
        delay: The steps that pass until a plan arrives.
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
        delay: int = 0,
    ) -> None:
        self.seeds = np.random.SeedSequence(seed).generate_state(steps or episodes).tolist()
        self.steps = steps or float("inf")
        self.reference_returns = reference_returns
        self.delay = delay
        num_envs = min(batch_size, len(self.seeds))
        options: dict[str, Any] = {"num_envs": num_envs, "max_steps": max_steps, "epsilon": epsilon, "video": video}
        self.runners = [
            MultiAgentRunner(spec, **options) if isinstance(spec, AgentMapping) else RolloutRunner(spec, **options)
            for spec in specs
        ]

    def __call__(self, policy: TensorDictModuleBase, device: torch.device, video: Path | None = None) -> dict[str, Any]:
        """Run the episodes, and record the first as a video. With several environments, `envs` has their results."""
        videos = self.videos(video) if video else {}
        episodes = {runner.name: self._run(runner, policy, device, videos.get(runner.name)) for runner in self.runners}
        results = self._summarise([episode for each in episodes.values() for episode in each])
        if len(episodes) > 1:
            results["envs"] = {name: self._summarise(each) for name, each in episodes.items()}
        return results

    def videos(self, video: Path) -> dict[str, Path]:
        """Return the video file of each environment that renders. With several, the files have their names."""
        names = {runner.name: re.sub(r"[^\w.-]", "_", runner.name) for runner in self.runners if runner.can_render}
        several = len(self.runners) > 1
        return {name: video.with_stem(f"{video.stem}-{names[name]}") if several else video for name in names}

    def versions(self) -> dict[str, str]:
        return {name: number for runner in self.runners for name, number in simulator_versions(runner.envs[0]).items()}

    def require_fit(self, policy: TensorDictModuleBase) -> None:
        with _delayed(policy, self.delay):
            for runner in self.runners:
                runner.require_fit(policy)

    def close(self) -> None:
        for runner in self.runners:
            runner.close()

    def _run(
        self, runner: RolloutRunner, policy: TensorDictModuleBase, device: torch.device, video: Path | None
    ) -> list[EpisodeStats]:
        episodes: list[EpisodeStats] = []
        steps = 0
        with evaluating(policy, device, self.seeds[0]), _delayed(policy, self.delay):
            for first in range(0, len(self.seeds), len(runner.envs)):
                seeds = self.seeds[first : first + len(runner.envs)]
                for episode in runner.run(policy, device, seeds, None if first else video):
                    episodes.append(episode)
                    if (steps := steps + episode.length) >= self.steps:
                        return episodes
        return episodes

    def _summarise(self, episodes: list[EpisodeStats]) -> dict[str, Any]:
        """Average the episodes. With several agents, the results are `main`'s, and `policies` has every policy's."""
        if names := dict.fromkeys(name for episode in episodes for name in episode.agents):
            by_policy = {name: [own for each in episodes for own in each.agents.get(name, ())] for name in names}
            policies = {name: self._summarise(own) for name, own in by_policy.items()}
            if MAIN not in policies:
                raise RlpipeError(f"no agent of the policy {MAIN} took part in any episode. Change eval.mapping")
            return policies[MAIN] | {"episodes": len(episodes), "policies": policies}
        returns = np.array([episode.reward for episode in episodes])
        results = {
            "episodes": len(episodes),
            "return_mean": float(returns.mean()),
            "return_std": float(returns.std()),
            "max_reward_mean": float(np.mean([episode.best_reward for episode in episodes])),
            "length_mean": float(np.mean([episode.length for episode in episodes])),
        }
        if self.reference_returns is not None:
            low, high = self.reference_returns
            results["normalized_score"] = 100 * (results["return_mean"] - low) / (high - low)
        for event in dict.fromkeys(event for episode in episodes for event in episode.events):
            results[f"{event}_rate"] = float(np.mean([episode.events.get(event, False) for episode in episodes]))
        return results
