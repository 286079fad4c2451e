"""Copies of one environment, in which a policy plays seeded episodes side by side."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import gymnasium
import torch
from tensordict.nn import TensorDictModuleBase

from rlpipe.envs.make import make_env
from rlpipe.envs.policy_runner import PolicyRunner, View, require_policy_fit
from rlpipe.envs.video import film, make_filmed_env
from rlpipe.errors import RlpipeError

log = logging.getLogger(__name__)


class Outcome:
    def __init__(self) -> None:
        self.reward = 0.0
        self.best_reward = -float("inf")
        self.length = 0
        self.over = False
        self.events: dict[str, bool] = {}
        """Whether the episode had a `success` or a `crash`, where the environment tells."""
        self.agents: dict[str, list[Outcome]] = {}
        """Among several agents: each one's own outcome, by its policy's name."""

    def add(self, reward: float, over: bool, info: Mapping[str, Any]) -> None:
        self.reward += reward
        self.best_reward = max(self.best_reward, reward)
        self.length += 1
        self.over = over
        for event, now in {
            "success": info.get("success", info.get("is_success")),
            "crash": info.get("crashed"),
        }.items():
            if now is not None:
                self.events[event] = bool(self.events.get(event) or now)


class RolloutRunner:
    """`epsilon` is the share of actions that are replaced by random ones."""

    def __init__(self, spec: Any, *, copies: int, max_steps: int | None, epsilon: float, video: bool) -> None:
        self.name = spec.id
        self.epsilon = epsilon
        self.envs: list[Any] = []
        if video:
            try:
                self.envs.append(self._make(spec, max_steps, filmed=True))
            except RlpipeError as error:
                log.warning("No videos: %s", error)
        self.can_film = bool(self.envs)
        self.envs += [self._make(spec, max_steps, filmed=False) for _ in range(copies - len(self.envs))]

    def play(
        self, policy: TensorDictModuleBase, device: torch.device, seeds: Sequence[int], video: Path | None
    ) -> list[Outcome]:
        """Play one episode per seed, and film the first."""
        views = [View(env, *env.reset(seed=seed)) for env, seed in zip(self.envs, seeds, strict=False)]
        for env, seed in zip(self.envs, seeds, strict=False):
            env.action_space.seed(seed)
        outcomes, player = [Outcome() for _ in seeds], PolicyRunner(policy, device, self.name, len(seeds))

        def step(running: Sequence[int]) -> None:
            actions = player.act({number: views[number] for number in running})
            for number in running:
                env = self.envs[number]
                observation, reward, terminal, timeout, info = env.step(self._or_random(actions[number], env))
                views[number] = View(env, observation, info, float(reward))
                outcomes[number].add(float(reward), terminal or timeout, info)

        return self._play_out(step, outcomes, video)

    def require_fit(self, policy: TensorDictModuleBase) -> None:
        require_policy_fit(self.envs[0], policy, "the policy")

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _make(self, spec: Any, max_steps: int | None, *, filmed: bool) -> Any:
        return make_filmed_env(spec, max_steps) if filmed else make_env(spec, max_steps=max_steps)

    def _play_out(
        self, step: Callable[[Sequence[int]], None], outcomes: list[Outcome], video: Path | None
    ) -> list[Outcome]:
        with film(self.envs[0], video) if video and self.can_film else nullcontext() as camera:
            if camera is not None:
                camera.shoot(0)
            while running := [number for number, outcome in enumerate(outcomes) if not outcome.over]:
                step(running)
                if camera is not None and 0 in running:
                    camera.shoot(outcomes[0].length)
        return outcomes

    def _or_random(self, action: Any, env: gymnasium.Env) -> Any:
        return env.action_space.sample() if env.action_space.np_random.random() < self.epsilon else action
