"""Small data sets, environments and shortcuts that tests share."""

import contextlib
import copy
import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import gymnasium
import h5py
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import forked
import rlpipe
from algorithm_cases import RESET_INFOS, case
from rlpipe.config.compose import ALGORITHMS, compose, parse
from rlpipe.config.settings import RECORDED_ONLY, dotted
from rlpipe.training.checkpoints import Checkpoints

ROOT = Path(__file__).resolve().parents[1]
SMALL = ("task=custom", "train.steps=20", "online.steps=0", "train.batch_size=32", "device=cpu", "compile=false")
# Shrunk for a test, two sizes of one algorithm make nearly the same graph.
ONE_PER_CLASS = [algo for algo in ALGORITHMS if not algo.endswith(("_small", "_best"))]


def tiny(algo):
    return case(algo).TINY


def tiny_overrides(algo):
    return [f"algo.{name}={json.dumps(value)}" for name, value in tiny(algo).items()]


def slow_but(usual, values):
    """Return the values as a test's cases. All but the `usual` ones are marked slow."""
    return [pytest.param(value, marks=[pytest.mark.slow] * (value not in usual)) for value in values]


def unavailable(reason):
    (pytest.fail if os.environ.get("RLPIPE_TEST_STRICT") else pytest.skip)(reason)


def need(module):
    if importlib.util.find_spec(module) is None:
        unavailable(f"{module} is not installed")


class Point(gymnasium.Env):
    """A point on a line, paid for being near 0. Pushes are between -2 and 2, or a choice of left and right."""

    observation_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, discrete=False):
        self.discrete = discrete
        self.action_space = Discrete(2) if discrete else Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1)
        return self.observe(), RESET_INFOS

    def step(self, action):
        assert self.action_space.contains(action)
        self.position += 0.1 * (2 * int(action) - 1 if self.discrete else float(action[0]))
        return self.observe(), -abs(self.position), False, False, {}

    def observe(self):
        return np.array([self.position, 1], np.float32)  # with a constant column


gymnasium.register("Point-v0", Point, max_episode_steps=20)
gymnasium.register("PointDiscrete-v0", Point, max_episode_steps=20, kwargs={"discrete": True})


def roll_out(env_id, act, episodes):
    rng, env, rows = np.random.default_rng(0), gymnasium.make(env_id), []
    for seed in range(episodes):
        observation, done = env.reset(seed=seed)[0], False
        while not done:
            action = act(observation, rng)
            successor, reward, terminal, timeout, _ = env.step(action)
            rows.append((observation, action, reward, successor, terminal, timeout))
            observation, done = successor, terminal or timeout
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def point_env(algo):
    return "PointDiscrete-v0" if algo in ALGORITHMS and case(algo).DISCRETE else "Point-v0"


@functools.cache
def point_data(algo=None):
    """Random pushes: imitating them gets nowhere, but their rewards show the way."""
    if point_env(algo) == "PointDiscrete-v0":
        return roll_out("PointDiscrete-v0", lambda _, rng: rng.integers(2), 100)
    if algo in ALGORITHMS:
        return case(algo).add_columns(point_data())
    return roll_out("Point-v0", lambda _, rng: rng.uniform(-2, 2, 1).astype(np.float32), 100)


@functools.cache
def sloppy_data():
    """Pushes that go the right way on average."""
    return roll_out("Point-v0", lambda state, rng: rng.normal(-3 * state[:1], 1.5).clip(-2, 2).astype(np.float32), 100)


def arrays(states, *, terminals=(), timeouts=(), successors=None):
    """One-column data whose rewards count the rows from 1. Flags are given as row numbers; None leaves the key out."""
    rows = np.arange(len(states))
    data = {
        "observations": np.array(states, np.float32)[:, None],
        "actions": -rows.astype(np.float32)[:, None],
        "rewards": rows.astype(np.float32) + 1,
        "terminals": np.isin(rows, terminals),
    }
    if timeouts is not None:
        data["timeouts"] = np.isin(rows, timeouts)
    if successors is not None:
        data["next_observations"] = np.array(successors, np.float32)[:, None]
    return data


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(data)
    return path


def read(path):
    data = {}
    with h5py.File(path) as file:
        file.visititems(lambda name, item: data.update({name: item[()]}) if isinstance(item, h5py.Dataset) else None)
    return data


def column(rows, *key):
    return rows[key].flatten().tolist()


def where(rows, flag):
    return rows["next", flag].flatten().nonzero().flatten().tolist()


def algo_in(overrides):
    return dict(override.partition("=")[::2] for override in overrides).get("algo", "iql")


def fit(*overrides, **options):
    """A small run. Later overrides replace earlier ones."""
    algo = algo_in(overrides)
    shrunk = tiny_overrides(algo) if algo in ALGORITHMS else ()
    exact = ["cuda.tf32=false", "cuda.cudnn_benchmark=false"] * ("device=cuda" in overrides)  # tests compare numbers
    merged = {override.partition("=")[0]: override for override in (*SMALL, *shrunk, *exact, *overrides)}
    with composing_once():
        return rlpipe.fit(*merged.values(), **options)


_composed = functools.cache(compose)
_parsed = functools.cache(lambda override: parse([override]))


def parse_once(overrides):
    return copy.deepcopy({key: value for each in overrides for key, value in _parsed(each).items()})


def compose_once(overrides):
    """Compose each pair of task and algorithm once, and replace plain values. Composing takes longer than a small run.

    Hydra gets all that is not a plain value of a known setting, and every mistake.
    """
    groups = tuple(sorted(each for each in overrides if each.startswith(("task=", "algo="))))
    others = [each for each in overrides if each not in groups]
    with contextlib.suppress(rlpipe.RlpipeError):
        defaults = _composed(groups)
        known = dotted(defaults.model_dump()).keys() - RECORDED_ONLY
        if all(each.partition("=")[0] in known and "{" not in each for each in others):
            return defaults.replace(parse_once(others))
    return compose(overrides)


def composing_once():
    return mock.patch.multiple("rlpipe.config.compose", compose=compose_once, parse=parse_once)


@contextlib.contextmanager
def without_pictures():
    """Skip a run's curves and predictions. Drawing takes longer than most tests' training."""
    with (
        mock.patch("rlpipe.training.hooks.curves.draw_curves", lambda *_, **__: None),
        mock.patch("rlpipe.runs.evaluate.draw_predictions", lambda *_, **__: None),
    ):
        yield


def command(module, *arguments, **options):
    """Variables can change what an import does, so with `env` the command starts from scratch."""
    if "env" not in options:
        return forked.run(module, *arguments, **options)
    return subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)], capture_output=True, text=True, **options
    )


@contextlib.contextmanager
def browse(path):
    """Open a page at a phone's width. It must fit, ask for nothing and run nothing."""
    need("playwright")
    from playwright.sync_api import sync_playwright

    if not (chromium := next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)):
        unavailable("neither chromium nor google-chrome is installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        page, events = browser.new_page(viewport={"width": 400, "height": 800}), []
        for event in ("console", "pageerror", "dialog", "request"):
            page.on(event, lambda happening: events.append(getattr(happening, "url", happening)))
        page.goto(path.as_uri())
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") == 400
        assert events == [path.as_uri()]
        browser.close()


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [{name: value for name, value in line.items() if name != "seconds_per_update"} for line in metrics(folder)]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def learned(folder, which="last"):
    """Every weight, target, moment and scale of a checkpoint."""
    state = Checkpoints(folder).load(which)["training"]
    tensors = {name: value for name, value in state["objective"].items() if isinstance(value, torch.Tensor)}
    return {
        "objective": tensors,
        "optimizers": state["updater"]["optimizers"],
        "scaler": state["updater"]["scaler"] or {},
    }


def collected(folder):
    """The rows of a run's online buffer."""
    return Checkpoints(folder).load("last")["training"]["phases"]["online"]["ring"]["rows"]


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


class At(rlpipe.Hook):
    """Calls `action(trainer)` after one given update."""

    every = 1

    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_updates(self, trainer):
        if trainer.step == self.step:
            self.action(trainer)


class Crash(Exception):
    pass


def crash(trainer):
    raise Crash
