"""D4RL's simulators, against the rows that D4RL recorded and against the d4rl package's own definitions."""

import ast
import pickle
from pathlib import Path

import gymnasium
import h5py
import mujoco
import numpy as np
import pytest
import torch
from gymnasium.envs.mujoco import MujocoEnv
from tensordict.nn import TensorDictModule

import rlpipe
from helpers import need, summary, unavailable
from rlpipe.envs.make import EnvSpec, build_env
from rlpipe.envs.renderer import choose_renderer
from rlpipe.envs.rollout_runner import RolloutRunner
from rlpipe.envs.sims import d4rl as simulators
from rlpipe.envs.sims.robotics import import_robotics
from rlpipe.envs.video import make_video_env
from rlpipe.tasks import TASKS
from rlpipe.threads import using_threads

CLIPPED_SPEED = 10
RECORDINGS = [
    ("d4rl/walker2d_medium-v2.hdf5", "walker2d-medium-v2"),
    ("d4rl/walker2d_medium_replay-v2_subset.hdf5", "walker2d-medium-replay-v2"),
    ("d4rl/walker2d_medium.hdf5", "walker2d-medium-v0"),
    ("d4rl/halfcheetah_medium-v2.hdf5", "halfcheetah-medium-v2"),
    ("d4rl/halfcheetah_medium_replay-v1.hdf5", "halfcheetah-medium-replay-v1"),
    ("d4rl/hopper_medium.hdf5", "hopper-medium-v0"),
    ("d4rl/hopper_random-v1.hdf5", "hopper-random-v1"),
    ("d4rl/ant_medium-v2.hdf5", "ant-medium-v2"),
    ("d4rl/antmaze-umaze-v0.hdf5", "antmaze-umaze-v0"),
    ("d4rl/antmaze-medium-diverse-v0.hdf5", "antmaze-medium-diverse-v0"),
    ("d4rl_subsets/antmaze-umaze-v0_subset.hdf5", "antmaze-umaze-v0"),
]


def replayed(env, path):
    """Step from up to 300 recorded states. Return the rows' largest errors, the rewards', and the wall contacts."""
    simulator, rows = env.unwrapped, rlpipe.load(path)[:]
    rows = rows[rows["next", "known"][:, 0]]
    positions, velocities = simulator.model.nq, simulator.model.nv
    width = min(rows["observation"].shape[1], 27 if "Ant-" in env.spec.id else 29)
    if "Hopper" in env.spec.id or "Walker" in env.spec.id:  # a clipped velocity hides the state
        rows = rows[rows["observation"][:, -velocities:].abs().amax(1) < CLIPPED_SPEED]
    rows = rows[:: len(rows) // 300 + 1]
    errors, touches = [], 0
    for row in rows:
        env.reset(seed=0)
        state = np.pad(row["observation"][:width].double().numpy(), (positions + velocities - width, 0))
        simulator.set_state(state[:positions], state[positions:])
        observation, reward, *_ = env.step(row["action"].numpy())
        gap = observation[:width] - row["next", "observation"][:width].numpy()
        errors.append((np.abs(gap).max(), abs(reward - row["next", "reward"].item())))
        touches += mujoco.mjtGeom.mjGEOM_BOX in simulator.model.geom_type[simulator.data.contact.geom].ravel().tolist()
    return *np.transpose(errors), touches


@pytest.mark.d4rl
@pytest.mark.parametrize(("name", "task"), RECORDINGS)
def test_recorded_actions_lead_to_the_recorded_successors(real, name, task):
    with rlpipe.make_env(task) as env:
        assert isinstance(env.unwrapped, MujocoEnv)
        errors, reward_errors, touches = replayed(env, real(name))
    assert len(errors) >= 40
    assert (errors < 1e-3).mean() > 0.98
    assert np.median(errors) < 2e-6
    assert np.median(reward_errors) < (1e-3 if task.startswith("ant-") else 1e-6)
    assert touches > 20 or "antmaze-umaze-v0_subset" not in name


@pytest.mark.d4rl
def test_the_stock_physics_does_not(real):
    errors, *_ = replayed(build_env(EnvSpec("Walker2d-v4")), real(RECORDINGS[0][0]))
    assert np.median(errors) > 0.01


def constants(d4rl, module):
    """Return the mazes that one of d4rl's modules defines. The module itself needs an obsolete simulator."""
    found = {}
    for node in ast.parse((Path(d4rl.__file__).parent / module).read_text()).body:
        if isinstance(node, ast.Assign):
            exec(ast.unparse(node), found)
    return found


@pytest.mark.parametrize(("maze", "name"), [("umaze", "U"), ("medium-play", "BIG"), ("large-diverse", "HARDEST")])
def test_an_antmaze_has_d4rls_walls_start_and_goals(d4rl, maze, name):
    cells = np.array(constants(d4rl, "locomotion/maze_env.py")[f"{name}_MAZE_TEST"], dtype=str)
    start, goal = (np.argwhere(cells == mark)[0] for mark in "rg")
    env = rlpipe.make_env(f"antmaze-{maze}-v2")
    model, goals = env.unwrapped.model, []
    walls = model.geom_pos[model.geom_type == mujoco.mjtGeom.mjGEOM_BOX, :2]
    np.testing.assert_array_equal(walls, 4 * (np.argwhere(cells == "1") - start)[:, ::-1])
    for seed in range(200):
        assert np.abs(env.reset(seed=seed)[0][:2]).max() <= 0.1
        goals.append(env.unwrapped.goal - 4 * (goal - start)[::-1])
    assert 0 < np.min(goals) < 0.2 < 1.3 < np.max(goals) < 1.5
    assert env.spec.max_episode_steps == (700 if maze == "umaze" else 1000)


@pytest.mark.parametrize(("distance", "height", "arrives"), [(0.45, 0.75, True), (0.55, 0.75, False), (2, 3.0, False)])
def test_only_the_goal_ends_an_antmaze_episode(distance, height, arrives):
    env = rlpipe.make_env("antmaze-umaze-v2")
    env.reset(seed=0)
    ant = env.unwrapped
    ant.set_state(np.r_[ant.goal + np.array([distance, 0]), height, ant.init_qpos[3:]], np.zeros(14))
    assert env.step(np.zeros(8))[1:] == (float(arrives), arrives, False, {"success": arrives})


@pytest.mark.parametrize(
    ("task", "name"),
    [("open-v0", "OPEN"), ("umaze-v1", "U_MAZE"), ("medium-v1", "MEDIUM_MAZE"), ("large-dense-v1", "LARGE_MAZE")],
)
def test_a_maze2d_has_d4rls_walls_starts_and_rewards(d4rl, task, name):
    cells = np.array([list(row) for row in constants(d4rl, "pointmaze/maze_model.py")[name].split("\\")])
    env = rlpipe.make_env(f"maze2d-{task}")
    starts = np.array([env.reset(seed=seed)[0][:2] for seed in range(400)])
    assert np.abs(starts - starts.round()).max() <= 0.1
    np.testing.assert_array_equal(np.unique(starts.round(), axis=0), np.argwhere(cells != "#"))
    for distance, sparse in [(0.0, 1), (0.49, 1), (0.51, 0)]:
        env.unwrapped.set_state(np.argwhere(cells == "G")[0] - distance * np.array([0.6, 0.8]), np.zeros(2))
        assert env.step(np.zeros(2))[1:3] == (pytest.approx(np.exp(-distance) if "dense" in task else sparse), False)


def test_the_ball_moves_as_gymnasium_robotics_point_does_and_stops_at_d4rls_walls():
    need("gymnasium_robotics")
    import_robotics("adroit")
    import gymnasium_robotics

    model = mujoco.MjModel.from_xml_path(str(Path(gymnasium_robotics.__file__).parent / "envs/assets/point/point.xml"))
    data, env = mujoco.MjData(model), rlpipe.make_env("maze2d-open-v0")
    env.reset(seed=0)
    data.qpos, data.qvel = (2, 1), (0, 7)
    env.unwrapped.set_state(data.qpos, data.qvel)
    for action in np.random.default_rng(0).uniform(-1, 1, (40, 2)):
        data.ctrl, data.qvel = action, data.qvel.clip(-5, 5)
        mujoco.mj_step(model, data)
        np.testing.assert_allclose(env.step(action)[0], np.r_[data.qpos, data.qvel], atol=1e-12)
    # The ball's origin is at 1.2, the wall's face at 1.5, and the radius is 0.1.
    assert [env.step(np.array([-1.0, 0]))[0][0] for _ in range(110)][-1] == pytest.approx(0.4, abs=0.01)


def adroit_rewards(env, path):
    with h5py.File(path) as file:
        names = [name for name in ("qpos", "qvel", "door_body_pos", "desired_orien") if name in file["infos"]]
        for row in range(0, 399, 4):
            env.reset(seed=0)
            env.unwrapped.set_env_state({name: file["infos"][name][row].astype(float) for name in names})
            yield env.step(file["actions"][row])[1] - file["rewards"][row]


@pytest.mark.d4rl
@pytest.mark.parametrize("task", ["door-expert-v1", "door-cloned-v1", "pen-human-v1"])
def test_adroit_gives_the_recorded_rewards(real_files, task):
    need("gymnasium_robotics")
    errors = np.abs(list(adroit_rewards(rlpipe.make_env(task), real_files / f"{task}.hdf5")))
    assert np.quantile(errors, 0.95) < 2e-3


def test_reaching_costs_in_hammer_and_relocate():
    """No file of these two is at hand, so the rewards are worked out from the observations, by D4RL's formulas."""
    need("gymnasium_robotics")
    env = rlpipe.make_env("relocate-human-v1")
    env.reset(seed=0)
    observation, reward, *_ = env.step(np.zeros(30))
    assert reward == pytest.approx(-0.1 * np.linalg.norm(observation[30:33]))  # from the ball to the palm

    env = rlpipe.make_env("hammer-human-v1")
    env.reset(seed=0)
    observation, reward, *_ = env.step(np.zeros(26))
    data, norm = env.unwrapped.data, np.linalg.norm
    palm, hammer, nail = observation[33:36], observation[36:39], observation[42:45]
    others = norm(data.site("tool").xpos - nail) + 10 * norm(nail - data.site("nail_goal").xpos) + norm(data.qvel) / 100
    assert reward == pytest.approx(-0.1 * norm(palm - hammer) - others)


def test_a_corrected_version_of_adroit_is_not_corrected_again(monkeypatch):
    need("gymnasium_robotics")
    import_robotics("adroit")
    spec = gymnasium.envs.registration.EnvSpec("AdroitHandDoor-v2", gymnasium.spec("CartPole-v1").entry_point)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    env = gymnasium.make(simulators.ADROIT["door"])
    env.reset(seed=0)
    assert env.step(0)[1] == 1


def test_the_pen_ends_when_it_is_dropped():
    need("gymnasium_robotics")
    env = rlpipe.make_env("pen-expert-v1")
    env.reset(seed=0)
    assert not env.step(np.zeros(24))[2]
    state = env.unwrapped.get_env_state()
    state["qpos"][24:27] += 0.5 * np.linalg.solve(env.unwrapped.data.xaxis[24:27].T, [0, 1, -0.6])
    env.unwrapped.set_env_state(state)
    _, reward, terminal, timeout, _ = env.step(np.zeros(24))
    assert (reward < -4, terminal, timeout) == (True, True, False)


@pytest.mark.parametrize("task", ["hopper-medium-v2", "antmaze-medium-play-v2", "maze2d-umaze-dense-v1"])
def test_a_pickled_simulator_repeats_an_episode(task):
    own = rlpipe.make_env(task).unwrapped
    steps = []
    for env in (own, pickle.loads(pickle.dumps(own))):
        env.reset(seed=3)
        steps.append([env.step(env.action_space.high)[:2] for _ in range(5)])
    np.testing.assert_equal(*steps)


def test_antmazes_that_step_in_threads_play_the_same_episodes():
    def ends(threads):
        with using_threads(threads):
            episodes = runner.run(policy, torch.device("cpu"), range(5), None)
        assert [episode.length for episode in episodes] == [10] * 5
        return [env.unwrapped.data.qpos.tolist() for env in runner.envs]

    policy = TensorDictModule(lambda observation: observation[:, 7:15].sin(), ["observation"], ["action"])
    spec = EnvSpec(TASKS["antmaze-umaze-v2"].env.id)
    runner = RolloutRunner(spec, num_envs=5, max_steps=10, epsilon=0.5, video=False)
    assert ends(3) == ends(1)


@pytest.mark.heavy
@pytest.mark.parametrize("task", ["antmaze-umaze-v2", "maze2d-large-v1"])
def test_a_mazes_video_shows_the_goal(task):
    if not choose_renderer():
        unavailable("no renderer")
    with make_video_env(EnvSpec(TASKS[task].env.id, {"width": 128, "height": 128})) as env:
        red, green, blue = np.moveaxis(env.render().astype(int), 2, 0)
    assert (green > np.maximum(red, blue) + 30).sum() >= 4


@pytest.mark.heavy
@pytest.mark.d4rl
def test_antmaze_is_scored_by_its_successes_and_the_walker_beside_its_data(train, real_files):
    short = ("eval.episodes=2", "eval.max_steps=5")
    found = summary(train("task=antmaze-umaze-v0", f"data.path={real_files / 'antmaze-umaze-v0.hdf5'}", *short))
    assert (found["eval"]["normalized_score"], found["eval"]["success_rate"], "data_score" in found) == (0, 0, False)

    path = real_files / "walker2d_medium-v2.hdf5"
    found = summary(train("task=walker2d-medium-v2", f"data.path={path}", *short, name="walker"))
    with h5py.File(path) as file:
        mean = file["rewards"][()].sum() / 2
    assert found["data_score"] == pytest.approx(100 * (mean - 1.629008) / (4592.3 - 1.629008))
