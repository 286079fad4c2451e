"""Step environments side by side, and turn what happens into rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict

from rlpipe import schema
from rlpipe.envs.make import EnvSpec, make_env
from rlpipe.envs.observing import instructions, observe
from rlpipe.errors import RlpipeError
from rlpipe.images import resize
from rlpipe.schema import Key, Size

Arrays = dict[Key, np.ndarray]


@dataclass
class _Episode:
    number: int
    env_index: int
    seen: Arrays
    reset_infos: Arrays = field(default_factory=dict)
    step: int = 0
    reward: float = 0.0
    last_reward: float = 0.0


class Collector:
    """Each of `num_envs` plays one episode after another. Episodes take `specs` in turn.

    It resets its environments itself, after reading their last observation, so a successor is never the next start.

    Args:
        vectors: The keys of the observation's numbers.
        cameras: By camera, the size to store and the size to render.
        told: The infos that the policy needs from each reset.
        stream: With `seed`, it decides the starts. Evaluation has others, so no policy is scored on those it saw.
    """

    TRAINING, RECORDING = 2, 3

    def __init__(
        self,
        specs: Sequence[EnvSpec],
        *,
        vectors: Sequence[Key],
        cameras: Mapping[str, tuple[Size, Size]],
        seed: int,
        reset_infos: Sequence[Key] = (),
        stream: int = TRAINING,
        num_envs: int = 1,
        max_steps: int | None = None,
    ) -> None:
        self.specs = specs
        self.envs = [[make_env(spec, max_steps=max_steps) for spec in specs] for _ in range(num_envs)]
        self.vectors = vectors
        self.cameras = cameras
        self.reset_infos = reset_infos
        self.seed, self.stream = seed, stream
        self.started = 0
        """The number of episodes so far, from which the next one has its number and its start."""
        self.finished: list[tuple[float, int]] = []
        """Returns and lengths, for the caller to empty."""
        self.playing: list[_Episode | None] = [None] * num_envs

    @property
    def action_space(self) -> gymnasium.Space:
        return self.envs[0][0].action_space

    def inputs(self) -> TensorDict:
        """Return what a policy sees, one row per lane."""
        episodes = self._episodes()
        inputs = _stack([episode.seen | episode.reset_infos for episode in episodes])
        inputs[schema.IS_INIT] = np.array([[episode.step == 0] for episode in episodes])
        inputs[schema.LAST_REWARD] = np.array([[episode.last_reward] for episode in episodes], np.float32)
        if len(self.specs) > 1:
            inputs[schema.ENV_INDEX] = np.array([episode.env_index for episode in episodes])
        return TensorDict({key: torch.from_numpy(value) for key, value in inputs.items()}, [len(episodes)])

    def step(self, actions: np.ndarray) -> Arrays:
        """Apply one action in each of the first lanes, or in all, and return their rows."""
        playing = zip(self._episodes(), actions, strict=False)
        return _stack([self._step(lane, episode, action) for lane, (episode, action) in enumerate(playing)])

    def blank_row(self) -> Arrays:
        """Return a row with the right keys, shapes and dtypes, without starting an episode."""
        seen = self._observe(0, 0, self.envs[0][0].reset(seed=0)[0])
        action = np.zeros(self.action_space.shape or (), np.float32 if self.action_space.shape else np.int64)
        return self._row(_Episode(0, 0, seen), action, seen, 0.0, False, False)

    def close(self) -> None:
        for envs in self.envs:
            for env in envs:
                env.close()

    def _episodes(self) -> list[_Episode]:
        self.playing = [episode or self._start(lane) for lane, episode in enumerate(self.playing)]
        return self.playing  # type: ignore[return-value]

    def _start(self, lane: int) -> _Episode:
        number, self.started = self.started, self.started + 1
        index = number % len(self.specs)
        seed = int(np.random.SeedSequence(self.seed, spawn_key=(self.stream, number)).generate_state(1)[0])
        observation, info = self.envs[lane][index].reset(seed=seed)
        reset_infos = instructions(info, self.reset_infos, self.specs[index].id)
        return _Episode(number, index, self._observe(lane, index, observation), reset_infos)

    def _step(self, lane: int, episode: _Episode, action: np.ndarray) -> Arrays:
        # A copy, because some environments clip their action in place.
        observation, reward, terminal, timeout, _ = self.envs[lane][episode.env_index].step(action.copy())
        successor = self._observe(lane, episode.env_index, observation)
        row = self._row(episode, action, successor, float(reward), bool(terminal), bool(timeout))
        for key in (schema.REWARD, *map(schema.next_key, self.vectors)):
            if not np.isfinite(row[key]).all():
                name = self.specs[episode.env_index].id
                raise RlpipeError(f"{name} gave a NaN or infinite {key[-1]} in step {episode.step} of an episode")
        episode.seen, episode.step, episode.reward = successor, episode.step + 1, episode.reward + float(reward)
        episode.last_reward = float(reward)
        if terminal or timeout:
            self.finished.append((episode.reward, episode.step))
            self.playing[lane] = None
        return row

    def _row(
        self, episode: _Episode, action: np.ndarray, successor: Arrays, reward: float, terminal: bool, timeout: bool
    ) -> Arrays:
        flags = {
            schema.KNOWN: True,
            schema.TERMINAL: terminal,
            schema.TIMEOUT: timeout,
            schema.DONE: terminal or timeout,
            schema.TERMINATED: terminal,
            schema.TRUNCATED: timeout,
        }
        return {
            **episode.seen,
            schema.ACTION: np.asarray(action),
            schema.EPISODE: np.array(episode.number),
            schema.STEP: np.array(episode.step),
            **({schema.ENV_INDEX: np.array(episode.env_index)} if len(self.specs) > 1 else {}),
            **{schema.next_key(key): value for key, value in successor.items()},
            schema.REWARD: np.array([reward], np.float32),
            **{key: np.array([flag]) for key, flag in flags.items()},
        }

    def _observe(self, lane: int, index: int, observation: Any) -> Arrays:
        rendered = {name: size for name, (_, size) in self.cameras.items()}
        seen = observe(self.envs[lane][index], observation, self.vectors, rendered)
        for name, (size, _) in self.cameras.items():
            key = schema.camera_key(name)
            seen[key] = resize(torch.from_numpy(seen[key]), size).numpy()
        return seen


def _stack(rows: Sequence[Arrays]) -> Arrays:
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}
