"""Run a policy for seeded episodes in a batch of environments."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict.nn import TensorDictModuleBase

from rlpipe.envs.make import make_env
from rlpipe.envs.policy_runner import PolicyRunner, TimeStep, require_policy_fit
from rlpipe.envs.video import make_video_env, record_video
from rlpipe.errors import RlpipeError
from rlpipe.threads import using_threads

log = logging.getLogger(__name__)

_MOST_WORKERS = 8  # more would only wait for the GIL


class EpisodeStats:
    def __init__(self) -> None:
        self.reward = 0.0
        self.best_reward = -float("inf")
        self.length = 0
        self.done = False
        self.events: dict[str, bool] = {}
        """Whether the episode had a `success` or a `crash`, if the environment reports it."""
        self.agents: dict[str, list[EpisodeStats]] = {}
        """With several agents: each agent's own statistics, by its policy's name."""

    def add(self, reward: float, done: bool, info: Mapping[str, Any]) -> None:
        self.reward += reward
        self.best_reward = max(self.best_reward, reward)
        self.length += 1
        self.done = done
        for event, now in ("success", info.get("success", info.get("is_success"))), ("crash", info.get("crashed")):
            if now is not None:
                self.events[event] = bool(self.events.get(event) or now)


class RolloutRunner:
    """Runs episodes in `num_envs` copies of an environment. A share `epsilon` of the actions is random."""

    def __init__(self, spec: Any, *, num_envs: int, max_steps: int | None, epsilon: float, video: bool) -> None:
        self.name = spec.id
        self.epsilon = epsilon
        self.envs: list[Any] = []
        if video:
            try:
                self.envs.append(self._make(spec, max_steps, render=True))
            except RlpipeError as error:
                log.warning("No videos: %s", error)
        self.can_render = bool(self.envs)
        self.envs += [self._make(spec, max_steps, render=False) for _ in range(num_envs - len(self.envs))]

    def run(
        self, policy: TensorDictModuleBase, device: torch.device, seeds: Sequence[int], video: Path | None
    ) -> list[EpisodeStats]:
        """Run one episode per seed, and record the first as a video."""
        latest = [TimeStep(env, *env.reset(seed=seed)) for env, seed in zip(self.envs, seeds, strict=False)]
        for env, seed in zip(self.envs, seeds, strict=False):
            env.action_space.seed(seed)
        episodes, runner = [EpisodeStats() for _ in seeds], PolicyRunner(policy, device, self.name, len(seeds))

        # A simulator may say that its steps are slow, share nothing and release the GIL.
        in_threads = getattr(self.envs[0].unwrapped, "steps_in_threads", False)
        workers = min(torch.get_num_threads(), _MOST_WORKERS) if in_threads else 1

        def advance(actions: np.ndarray, numbers: Sequence[int]) -> None:
            for number in numbers:
                env = self.envs[number]
                observation, reward, terminal, timeout, info = env.step(self._or_random(actions[number], env))
                latest[number] = TimeStep(env, observation, info, float(reward))
                episodes[number].add(float(reward), terminal or timeout, info)

        def step(running: Sequence[int]) -> None:
            actions = runner.act({number: latest[number] for number in running})
            others = [pool.submit(advance, actions, running[first::workers]) for first in range(1, workers)]
            advance(actions, running[::workers])
            for each in others:
                each.result()

        # PyTorch's idle threads would spin on the cores that the simulators need.
        with ThreadPoolExecutor(workers) as pool, using_threads(1) if in_threads else nullcontext():
            return self._run_to_end(step, episodes, video)

    def require_fit(self, policy: TensorDictModuleBase) -> None:
        require_policy_fit(self.envs[0], policy, "the policy")

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _make(self, spec: Any, max_steps: int | None, *, render: bool) -> Any:
        return (make_video_env if render else make_env)(spec, max_steps=max_steps)

    def _run_to_end(
        self, step: Callable[[Sequence[int]], None], episodes: list[EpisodeStats], video: Path | None
    ) -> list[EpisodeStats]:
        recording = record_video(self.envs[0], video) if video and self.can_render else nullcontext(lambda _: None)
        with recording as add_frame:
            add_frame(0)
            while running := [number for number, episode in enumerate(episodes) if not episode.done]:
                step(running)
                if 0 in running:
                    add_frame(episodes[0].length)
        return episodes

    def _or_random(self, action: Any, env: gymnasium.Env) -> Any:
        return env.action_space.sample() if env.action_space.np_random.random() < self.epsilon else action
