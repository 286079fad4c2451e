"""Frames and dict observations in the algorithms that read them through an ObservationEncoder."""

import copy
import functools
from contextlib import nullcontext

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

import rlpipe
from algorithm_cases import RESET_INFOS, case
from helpers import ONE_PER_CLASS, Point, assert_identical, fit, point_data, point_env, tiny
from rlpipe.config.compose import compose
from rlpipe.networks.encoders import encoders_in
from rlpipe.objectives import Track
from rlpipe.policies.export import export
from rlpipe.policies.stored import describe, rebuild
from rlpipe.runs.objective import build_objective, objective_class
from rlpipe.runs.profile import profile_of
from rlpipe.training.precision import Precision
from rlpipe.training.stacked_update import MappedGraphs, StackedUpdate
from rlpipe.training.updater import Updater

slow = pytest.mark.slow
settings_of = functools.cache(lambda algo: compose(["task=custom", f"algo={algo}"]).algo)
READERS = [algo for algo in ONE_PER_CLASS if objective_class(settings_of(algo)).can_read_images]
SIZE = (4, 12)


def picture(position):
    """Draw positions from -2 to 2 as a bright column, in frames of shape (..., H, W, 3)."""
    columns = 255 * np.exp(-np.square(2 * (np.linspace(-2, 2, SIZE[1]) - np.clip(position, -2, 2)[..., None])))
    return np.broadcast_to(columns[..., None, :, None], (*np.shape(position), *SIZE, 3)).astype(np.uint8)


class SeenPoint(Point):
    """The point task, where only the frame shows the position."""

    observation_space = Dict(state=Box(-np.inf, np.inf, (1,)), pixels=Box(0, 255, (*SIZE, 3), np.uint8))

    def observe(self):
        return {"state": np.ones(1, np.float32), "pixels": picture(np.array(self.position))}


gymnasium.register("SeenPoint-v0", SeenPoint, max_episode_steps=20)
gymnasium.register("SeenPointDiscrete-v0", SeenPoint, max_episode_steps=20, kwargs={"discrete": True})


@functools.cache
def seen_data(algo, state=True):
    data = dict(point_data(algo))
    for name in ("observations", "next_observations"):
        data[name] = {"images/pixels": picture(data[name][:, 0])} | ({"state": data[name][:, 1:]} if state else {})
    if "infos/first_observation" in data:
        data["infos/first_observation"] = data["infos/first_observation"][:, 1:]
    return data


def build(algo, state=True):
    objective = build_objective(settings_of(algo) | tiny(algo), profile_of(rlpipe.load(seen_data(algo, state)).storage))
    windows = {("next", "observation"): [0], **objective.windows}  # only a window brings the successors' frames
    rows = (buffer := rlpipe.load(seen_data(algo, state), windows=windows)).with_goals(buffer[15:23], objective.goals)
    if ("next", "observation") not in objective.windows:
        rows["next", "observation"] = rows["next", "observation"].apply(lambda values: values[:, 0])
    return objective, dict(
        rows.select(*objective.in_keys, *["goals"] * bool(objective.goals)).items(include_nested=True, leaves_only=True)
    )


def updater_of(objective, amp=False):
    return Updater(objective, Precision(torch.device("cpu"), amp), steps=10)


def test_every_algorithm_reads_images_in_one_way_or_the_other():
    assert all(objective_class(settings_of(algo)).reads_images != (algo in READERS) for algo in ONE_PER_CLASS)


@pytest.mark.heavy
@pytest.mark.parametrize("algo", READERS)
def test_a_state_alone_gives_its_encoders_no_weights(algo):
    encoders = encoders_in(rlpipe.make_objective(algo, rlpipe.load(point_data(algo)), **tiny(algo)))
    state = torch.randn(3, 2)
    assert encoders
    assert all(not encoder.state_dict() and encoder(state) is state for encoder in encoders)


@pytest.mark.heavy
@pytest.mark.amp
@pytest.mark.parametrize(("state", "amp"), [(True, "fp16"), (False, "bf16")])
@pytest.mark.parametrize("algo", READERS)
def test_every_encoder_learns_or_is_tracked_and_the_policy_is_rebuilt(algo, state, amp):
    objective, batch = build(algo, state)
    before, updater = copy.deepcopy(objective), updater_of(objective, amp)
    if updater.scaler:
        updater.scaler.scale.fill_(1)
    for step in range(2):
        assert updater.update(batch, step).values.isfinite().all()
    for old, new in zip(encoders_in(before), encoders_in(objective), strict=True):
        assert not torch.equal(next(old.parameters()), next(new.parameters()))
    for stage in objective.stages():
        if isinstance(stage, Track):
            assert encoders_in(stage.target)

    rebuilt = rebuild(describe(objective.policy), objective.policy.state_dict(), {})
    assert list(rebuilt.cameras) == ["pixels"]
    seen = {"state": [1.0], "pixels": picture(np.array(0.5))}
    seen |= RESET_INFOS | {"goal": dict(seen)}
    for _ in range(2):
        torch.manual_seed(0)
        expected = objective.policy.act(seen, reward=1)
        torch.manual_seed(0)
        np.testing.assert_array_equal(rebuilt.act(seen, reward=1), expected)


@pytest.mark.heavy
@pytest.mark.parametrize("algo", [pytest.param(algo, marks=[slow] * (algo not in ("iql", "dqn"))) for algo in READERS])
def test_a_traced_update_is_the_eager_one(algo, backend):
    objective, batch = build(algo)
    eager, compiled = updater_of(objective), updater_of(copy.deepcopy(objective))
    compiled.compile(batch)
    for step in range(2):
        values = []
        for updater in (eager, compiled):
            torch.manual_seed(step)
            values.append(updater.update(batch, step).values)
        torch.testing.assert_close(*values, rtol=1e-3, atol=1e-4)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "algo",
    [
        pytest.param(algo, marks=[slow] * (algo != "bc"))
        for algo in READERS
        if objective_class(settings_of(algo)).stacks
    ],
)
def test_stacked_seeds_learn_as_they_would_alone(algo):
    (first, batch), (second, _) = build(algo), build(algo)
    alone = updater_of(copy.deepcopy(second))
    updaters, generators = [updater_of(first), updater_of(second)], [torch.Generator().manual_seed(n) for n in (0, 1)]
    stack = StackedUpdate(MappedGraphs(updaters[0], batch, 2), updaters, generators)
    torch.manual_seed(1)
    for step in range(2):
        found = stack.update([batch, batch], step, [0, 1])[1].values
        torch.testing.assert_close(found, alone.update(batch, step).values, rtol=1e-3, atol=1e-4)


def test_dqn_bootstraps_from_the_last_frame_where_no_successor_was_recorded():
    dqn, batch = build("dqn")
    batch["next", "known"][:, -1] = False
    frames = batch["observation", "images", "pixels"]
    seen = []
    dqn.critic_target.values = lambda last, head: seen.append(last) or torch.zeros(8, 2)
    updater_of(dqn).update(batch, 0)
    assert_identical(seen[0]["observation", "images", "pixels"], frames[:, 1] / 255)


def run(algo, *overrides, out, cameras="[pixels]", state=True):
    options = (f"algo={algo}", f"env.id=Seen{point_env(algo)}", f"data.cameras={cameras}", "eval.video=false")
    return fit(*options, *overrides, f"out={out}", data=seen_data(algo, state))


@pytest.mark.parametrize("algo", [pytest.param(algo, marks=[slow] * (algo not in ("sac", "dt"))) for algo in READERS])
def test_a_run_trains_collects_validates_and_loads(algo, tmp_path):
    steps = ("train.steps=4", f"online.steps={8 if case(algo).ONLINE else 0}", "train.batch_size=8")
    options = (*steps, "eval.episodes=1", "data.holdout=0.01")
    result = run(algo, *options, out=tmp_path)
    assert np.isfinite([result["eval"]["return_mean"], *result["validation"].values()]).all()
    inputs = {("observation", "state"): (1,), ("observation", "images", "pixels"): (3, *SIZE)}
    assert rlpipe.load_policy(tmp_path).inputs == inputs


def test_cameras_are_read_unasked_only_where_there_is_no_state(tmp_path):
    for state, key in ((True, ("observation", "state")), (False, ("observation", "images", "pixels"))):
        run("bc", "train.steps=1", "eval.episodes=0", out=tmp_path / str(state), cameras="null", state=state)
        assert list(rlpipe.load_policy(tmp_path / str(state)).inputs) == [key]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "settings",
    [
        "iql algo.actor_lr=3e-3 algo.critic_lr=3e-3 algo.value_lr=3e-3 algo.beta=10 train.steps=400",
        pytest.param("discrete_cql algo.lr=3e-3 algo.alpha=0.1 train.steps=200", marks=slow),
    ],
    ids=["iql", "discrete_cql"],
)
def test_offline_rl_solves_from_random_actions_what_only_the_frames_reveal(settings, tmp_path):
    """A random policy gets about -13, standing still -10, and the best policy about -1."""
    algo, *options = settings.split()
    options += ["algo.tau=0.05", "algo.discount=0.8", "eval.episodes=30", "train.batch_size=64", "algo.hidden=[32,32]"]
    seeing = run(algo, *options, out=tmp_path / "seeing")["eval"]["return_mean"]
    blind = run(algo, *options, out=tmp_path / "blind", cameras="null")["eval"]["return_mean"]
    assert seeing > -4 > -8 > blind


@slow
@pytest.mark.parametrize("algo", READERS)
def test_a_policy_with_an_encoder_exports_unless_it_has_a_memory(algo, tmp_path):
    policy = build(algo)[0].policy
    with pytest.raises(rlpipe.RlpipeError, match="remembers") if policy.chunk_spec.export_obstacle else nullcontext():
        metadata, difference = export(policy, tmp_path / "policy.pt2")
        assert [each["name"] for each in metadata["inputs"]] == ["observation.state", "observation.images.pixels"]
        assert difference < 1e-4
