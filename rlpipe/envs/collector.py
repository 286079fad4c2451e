"""Step several environments, and turn their transitions into rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rlpipe import schema
from rlpipe.envs.make import EnvSpec, make_env
from rlpipe.envs.observing import observe
from rlpipe.images import resize
from rlpipe.schema import Key, Size

Arrays = dict[Key, np.ndarray]


@dataclass
class _Episode:
    number: int
    env_index: int
    inputs: Arrays
    reset_infos: Arrays = field(default_factory=dict)
    step: int = 0
    reward: float = 0.0
    last_reward: float = 0.0


class Collector:
    """Runs one episode after another in each of `num_envs` environments. Episodes take `specs` in turn.

    It resets an environment only after reading its final observation, so a next observation is never a new start.

    Args:
        vectors: The keys of the observation's parts that are not frames.
        cameras: By camera, the size to store and the size to render.
        at_reset: Gives the policy's inputs that hold for a whole episode, from the environment and its reset's info.
        stream: The random stream of the start states. Evaluation has its own, so it never repeats those of training.
    """

    TRAINING, RECORDING = 2, 3

    def __init__(
        self,
        specs: Sequence[EnvSpec],
        *,
        vectors: Sequence[Key],
        cameras: Mapping[str, tuple[Size, Size]],
        seed: int,
        at_reset: Callable[[Any, Mapping[str, Any]], Arrays] | None = None,
        stream: int = TRAINING,
        num_envs: int = 1,
        max_steps: int | None = None,
    ) -> None:
        self.specs = specs
        self.envs = [[make_env(spec, max_steps=max_steps) for spec in specs] for _ in range(num_envs)]
        self.action_space = self.envs[0][0].action_space
        self.vectors, self.cameras, self.at_reset = vectors, cameras, at_reset
        self.seed, self.stream = seed, stream
        self.started = 0
        """The number of episodes so far. It gives the next one its number and its seed."""
        self.finished: list[tuple[float, int]] = []
        """The returns and lengths of finished episodes. The caller may clear it."""
        self.running: list[_Episode | None] = [None] * num_envs

    def inputs(self) -> TensorDict:
        """Return the policy's inputs, one row per environment."""
        episodes = self._episodes()
        inputs = _stack([episode.inputs | episode.reset_infos for episode in episodes])
        inputs[schema.IS_INIT] = np.array([[episode.step == 0] for episode in episodes])
        inputs[schema.LAST_REWARD] = np.array([[episode.last_reward] for episode in episodes], np.float32)
        if len(self.specs) > 1:
            inputs[schema.ENV_INDEX] = np.array([episode.env_index for episode in episodes])
        return TensorDict({key: torch.from_numpy(value) for key, value in inputs.items()}, [len(episodes)])

    def step(self, actions: np.ndarray) -> Arrays:
        """Step as many environments as there are actions, and return their rows."""
        running = zip(self._episodes(), actions, strict=False)
        return _stack([self._step(slot, episode, action) for slot, (episode, action) in enumerate(running)])

    def blank_row(self) -> Arrays:
        """Return a row with the right keys, shapes and dtypes, without starting an episode."""
        inputs = self._observe(0, 0, self.envs[0][0].reset(seed=0)[0])
        action = np.zeros(self.action_space.shape or (), np.float32 if self.action_space.shape else np.int64)
        return self._row(_Episode(0, 0, inputs), action, inputs, 0.0, False, False)

    def close(self) -> None:
        for envs in self.envs:
            for env in envs:
                env.close()

    def _episodes(self) -> list[_Episode]:
        self.running = [episode or self._start(slot) for slot, episode in enumerate(self.running)]
        return self.running  # type: ignore[return-value]

    def _start(self, slot: int) -> _Episode:
        number, self.started = self.started, self.started + 1
        index = number % len(self.specs)
        seed = int(np.random.SeedSequence(self.seed, spawn_key=(self.stream, number)).generate_state(1)[0])
        observation, info = self.envs[slot][index].reset(seed=seed)
        reset_infos = self.at_reset(self.envs[slot][index], info) if self.at_reset else {}
        return _Episode(number, index, self._observe(slot, index, observation), reset_infos)

    def _step(self, slot: int, episode: _Episode, action: np.ndarray) -> Arrays:
        # A copy, because some environments clip their action in place.
        observation, reward, terminal, timeout, _ = self.envs[slot][episode.env_index].step(action.copy())
        successor = self._observe(slot, episode.env_index, observation)
        row = self._row(episode, action, successor, float(reward), bool(terminal), bool(timeout))
        episode.inputs, episode.step, episode.reward = successor, episode.step + 1, episode.reward + float(reward)
        episode.last_reward = float(reward)
        if terminal or timeout:
            self.finished.append((episode.reward, episode.step))
            self.running[slot] = None
        return row

    def _row(
        self, episode: _Episode, action: np.ndarray, successor: Arrays, reward: float, terminal: bool, timeout: bool
    ) -> Arrays:
        flags = {schema.KNOWN: True, schema.TERMINAL: terminal, schema.TIMEOUT: timeout}
        flags |= {schema.DONE: terminal or timeout, schema.TERMINATED: terminal, schema.TRUNCATED: timeout}
        return {
            **episode.inputs,
            schema.ACTION: np.asarray(action),
            schema.EPISODE: np.array(episode.number),
            schema.STEP: np.array(episode.step),
            **({schema.ENV_INDEX: np.array(episode.env_index)} if len(self.specs) > 1 else {}),
            **{schema.next_key(key): value for key, value in successor.items()},
            schema.REWARD: np.array([reward], np.float32),
            **{key: np.array([flag]) for key, flag in flags.items()},
        }

    def _observe(self, slot: int, index: int, observation: Any) -> Arrays:
        rendered = {name: size for name, (_, size) in self.cameras.items()}
        inputs = observe(self.envs[slot][index], observation, self.vectors, rendered)
        for name, (size, _) in self.cameras.items():
            key = schema.camera_key(name)
            inputs[key] = resize(torch.from_numpy(inputs[key]), size).numpy()
        return inputs


def _stack(rows: Sequence[Arrays]) -> Arrays:
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}
