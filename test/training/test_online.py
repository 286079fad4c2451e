"""The online phase: its batches, its update schedule, its metrics and resuming it."""

import signal

import gymnasium
import pytest
import torch
import yaml

import rlpipe
from helpers import (
    At,
    Crash,
    Point,
    collected,
    command,
    compose_once,
    crash,
    fit,
    metrics,
    need,
    point_data,
    read,
    summary,
    where,
)
from rlpipe.config.resolve import resolve
from rlpipe.runs.collect import record
from rlpipe.training.checkpoints import Checkpoints

POINT = ("env.id=Point-v0", "eval.episodes=1", "eval.video=false")


class Marked(Point):
    """Its constant column is 2, where the data's is 1."""

    def observe(self):
        return super().observe() * (1, 2)


gymnasium.register("Marked-v0", Marked, max_episode_steps=20, disable_env_checker=True)


class Watch(rlpipe.Hook):
    """Keeps each update's count of online rows, and the environment steps made before it."""

    def on_start(self, trainer):
        self.phase, self.online_rows, self.env_steps = trainer.phases[-1], [], []

    def before_forward(self, stage, batch):
        self.online_rows.append(int((batch["observation"][:, 1] == 2).sum()))
        self.env_steps.append(self.phase.env_steps)


def online(tmp_path, *overrides, **options):
    return fit(*POINT, "train.steps=0", f"out={tmp_path}", *overrides, **options)


@pytest.mark.heavy
@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("ratio", [0, 0.25, 1])
def test_every_batch_has_the_online_share_and_the_log_counts_the_online_phase_alone(train, ratio, prioritized):
    options = ("env.id=Marked-v0", "train.steps=5", "online.steps=30", "online.capacity=7", f"online.ratio={ratio}")
    folder = train(*POINT, *options, "log.every=8", f"replay.prioritized={prioritized}", hooks=[watch := Watch()])
    assert watch.online_rows == [0] * 5 + [32 * ratio] * 30
    logged = [(line["step"], line.get("env_steps"), line.get("online_share")) for line in metrics(folder)]
    assert logged == [(5, None, None), *((step, step - 5, ratio) for step in (8, 16, 24, 32, 35))]
    assert [line["step"] for line in metrics(folder) if "eval/return_mean" in line] == [5, 35]
    assert len(collected(folder)["step"]) == 7
    assert summary(folder)["dataset"]["rows"] == 2000


@pytest.mark.parametrize("prioritized", [False, True])
def test_iql_draws_collected_rows_as_often_as_recorded_ones(tmp_path, prioritized):
    ten_rows = rlpipe.load({name: values[:10] for name, values in point_data().items()})
    options = ("env.id=Marked-v0", "train.steps=2", "online.steps=40", "online.capacity=30", "train.batch_size=8")
    online(tmp_path, *options, f"replay.prioritized={prioritized}", data=ten_rows, hooks=[watch := Watch()])
    # 8 n / (n + 10) of a batch, where the buffer holds n rows
    assert [watch.online_rows[1 + steps] for steps in (0, 1, 3, 6, 10, 15, 30, 40)] == [0, 1, 2, 3, 4, 5, 6, 6]


@pytest.mark.parametrize(
    ("settings", "ratio", "schedule"),
    [
        ("algo=iql", "uniform", "restart"),
        ("algo=awac train.steps=0 init=earlier data.path=rows.hdf5", "uniform", "restart"),
        ("algo=iql train.steps=0 init=earlier", 1, "restart"),
        ("algo=iql train.steps=0 data.path=rows.hdf5", 0.5, "continue"),
        ("algo=iql online.ratio=0.25 online.schedule=continue", 0.25, "continue"),
        ("algo=cql", 0.5, "restart"),
    ],
)
def test_the_defaults_for_going_online(settings, ratio, schedule):
    composed = compose_once(["task=custom", "online.steps=10", *settings.split()])
    resolved = resolve(composed, data_given=False, own_objective=False).online
    assert (resolved.ratio, resolved.schedule) == (ratio, schedule)


def actor_rates(folder):
    return [line["lr/actor"] / 3e-4 for line in metrics(folder)]


@pytest.mark.parametrize("in_one_run", [True, False])
def test_the_schedule_ends_with_the_offline_phase_and_then_rises_and_falls(train, in_one_run):
    folder = train(*POINT, "train.steps=8", f"online.steps={4 * in_one_run}", "log.every=1")
    rlpipe.fit(f"resume={folder}", "online.steps=4")
    falling = [1, 0.9619, 0.8536, 0.6913, 0.5, 0.3087, 0.1464, 0.0381]
    assert actor_rates(folder) == pytest.approx([*falling, 0, 0.0381, 0.1464, 0.0381], abs=1e-4)
    assert [line["lr/critic"] for line in metrics(folder)] == pytest.approx([3e-4] * 12)


def test_a_restart_goes_back_through_a_quarter_of_what_follows_the_warm_up(train):
    options = ("train.steps=16", "train.warmup=8", "train.schedule=linear", "online.steps=4", "log.every=1")
    assert actor_rates(train(*POINT, *options))[-5:] == pytest.approx([1 / 8, 0, 1 / 8, 2 / 8, 1 / 8])


def test_an_earlier_releases_online_run_keeps_its_one_schedule_and_its_ratio(train, tmp_path):
    options = ("train.steps=2", "online.steps=2", "online.schedule=continue", "online.ratio=0.5", "checkpoint.every=3")
    with pytest.raises(Crash):
        train(*POINT, *options, "log.every=1", hooks=[At(4, crash)])
    config = tmp_path / "run/config.yaml"
    stored = yaml.safe_load(config.read_text())
    del stored["online"]["schedule"], stored["algo"]["actor_dropout"]
    config.write_text(yaml.safe_dump(stored))
    rlpipe.fit(f"resume={config.parent}")
    assert actor_rates(config.parent) == pytest.approx([1, 0.8536, 0.5, 0.1464], abs=1e-4)
    assert metrics(config.parent)[-1]["online_share"] == 0.5


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("settings", "steps_before_updates"),
    [
        ("online.steps=20", range(3, 21)),
        ("online.steps=7 online.warmup=4 online.updates_per_step=2", [5, 5, 6, 6, 7, 7]),
        ("online.steps=13 online.warmup=0 online.updates_per_step=0.25", [4, 8, 13]),
        ("online.steps=7 online.warmup=0 online.envs=3", [3, 3, 3, 6, 6, 6, 7]),
        ("online.steps=7 online.warmup=0 online.collect=episode online.max_steps=3", [3, 3, 3, 6, 6, 6, 7]),
    ],
)
def test_the_update_schedule_by_hand(tmp_path, settings, steps_before_updates):
    result = online(tmp_path, *settings.split(), hooks=[watch := Watch()])
    assert watch.env_steps == list(steps_before_updates)
    assert (result["steps"], result["online"]["env_steps"]) == (len(watch.env_steps), watch.env_steps[-1])
    assert result["dataset"]["rows"] == 0


@pytest.mark.heavy
def test_returns_and_epsilon_are_logged(tmp_path):
    schedule = ("online.warmup=10", "algo.epsilon_steps=40", "algo.epsilon_end=0.2")
    online(tmp_path, "algo=dqn", "env.id=PointDiscrete-v0", "online.steps=70", "log.every=20", *schedule)
    lines, rewards = metrics(tmp_path), collected(tmp_path)["next", "reward"][:60].view(3, 20)
    assert [line["epsilon"] for line in lines] == pytest.approx([0.6, 0.2, 0.2])
    assert [line["online/return_mean"] for line in lines] == pytest.approx(rewards.sum(1).tolist())
    assert all(line["env_steps_per_second"] > 0 for line in lines)


@pytest.mark.heavy
def test_only_an_untrained_policy_warms_up_at_random(train, tmp_path):
    options = (*POINT, "algo=td3_bc", "algo.exploration_noise=0", "online.steps=41", "online.warmup=40")
    online(tmp_path / "fresh", *options)
    assert collected(tmp_path / "fresh")["action"].std() > 1
    folder = train(*options, "checkpoint.every=20")
    rows = collected(folder)
    torch.testing.assert_close(rows["action"], rlpipe.load_policy(folder, 20)(rows["observation"]))


@pytest.mark.heavy
@pytest.mark.parametrize("num_envs", [1, 2])
def test_resume_restores_rows_priorities_and_counters_and_closes_episodes_as_timeouts(train, tmp_path, num_envs):
    options = (*POINT, "train.steps=4", "online.steps=60", "checkpoint.every=30", "replay.prioritized=true")
    with pytest.raises(Crash):
        train(*options, f"online.envs={num_envs}", hooks=[At(33, crash)])
    folder, restored = tmp_path / "run", {}
    before, saved = collected(folder), Checkpoints(folder).load("last")["training"]["phases"]

    class Look(rlpipe.Hook):
        def on_start(self, trainer):
            restored.update({phase.name: phase.sampler.values.copy() for phase in trainer.phases})

    result = rlpipe.fit(f"resume={folder}", hooks=[Look()])
    assert (result["steps"], result["online"]["env_steps"]) == (64, 60)
    for name, count in {"offline": 2000, "online": 26}.items():
        assert restored[name][:count].tolist() == saved[name]["priorities"]["values"].tolist()
        assert len(set(restored[name][:count])) > 10
    after = collected(folder)
    assert torch.equal(after["next", "observation"][:26], before["next", "observation"])
    assert where(after, "timeout") == ([19, 25, 45] if num_envs == 1 else [24, 25])
    assert after["episode"][26] == 2
    assert after["step"][26] == 0


@pytest.mark.heavy
def test_a_finished_run_can_go_online_and_then_only_its_end_can_move(train):
    folder = train(*POINT)
    assert rlpipe.fit(f"resume={folder}", "online.steps=10")["steps"] == 30
    assert rlpipe.fit(f"resume={folder}", "online.steps=15")["online"]["env_steps"] == 15
    for change in ("train.steps=25", "online.envs=2", "online.steps=3", "online.steps=0"):
        with pytest.raises(rlpipe.RlpipeError, match=change.partition("=")[0]):
            rlpipe.fit(f"resume={folder}", change)
    assert summary(folder)["steps"] == 35


def test_a_signal_during_the_warm_up_saves_what_was_collected(tmp_path, monkeypatch):
    steps, step = [], Point.step

    def interrupting(env, action):
        steps.append(action)
        if len(steps) == 7:
            signal.raise_signal(signal.SIGINT)
        return step(env, action)

    monkeypatch.setattr(Point, "step", interrupting)
    with pytest.raises(KeyboardInterrupt):
        online(tmp_path, "online.steps=60", "online.warmup=50")
    assert len(collected(tmp_path)["step"]) == 7
    assert rlpipe.fit(f"resume={tmp_path}")["online"]["env_steps"] == 60


@pytest.mark.heavy
def test_one_compilation_serves_both_phases_and_matches_eager(train, backend):
    options = (*POINT, "algo=bc", "train.steps=5", "online.steps=10", "online.ratio=0.25")
    eager, compiled = train(*options, name="eager"), train(*options, "compile=true", name="compiled")
    assert summary(compiled)["compiled"]
    torch.testing.assert_close(collected(compiled), collected(eager))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("env.id=null", "needs an environment"),
        ("train.steps=5", "needs data.path.*train.steps=0"),
        ("online.ratio=0.5", "needs data.path.*online.ratio"),
        ("online.ratio=1.5", "online.ratio=1.5"),
        ("online.updates_per_step=0.01", "gives no update"),
        ("online.envs=4 online.capacity=3", "cannot hold one step"),
        ("algo=dqn", "dqn needs discrete actions"),
        ("algo=sac env.id=PointDiscrete-v0", "sac needs continuous actions"),
        ("algo=bc replay.prioritized=true", "no priorities"),
        ("env.id=[Point-v0,Pendulum-v1]", "Point-v0 has observations in .* and Pendulum-v1 in"),
        ("env.id=[Point-v0,PointDiscrete-v0]", "Point-v0 has actions in .* and PointDiscrete-v0 in"),
        ("env.id=[Point-v0,Point-v0]", "may stand once"),
    ],
)
def test_a_mistake_is_named_before_the_folder_is_made(tmp_path, settings, message):
    with pytest.raises(rlpipe.RlpipeError, match=message):
        online(tmp_path / "run", "online.steps=10", *settings.split())
    assert not (tmp_path / "run").exists()


def test_data_for_several_heads_must_say_where_each_row_is_from(tmp_path):
    gymnasium.register("PointDiscrete-v1", Point, max_episode_steps=5, kwargs={"discrete": True})
    run = ("algo=dqn", "env.id=[PointDiscrete-v0,PointDiscrete-v1]", "eval.episodes=0", f"out={tmp_path}")
    rows = torch.arange(2000).numpy()
    for infos in ({}, {"infos/env_index": rows % 3}):
        with pytest.raises(rlpipe.DataError, match="env_index"):
            fit(*run, data=rlpipe.load(point_data("dqn") | infos))
    assert (
        fit(*run, "online.steps=5", data=rlpipe.load(point_data("dqn") | {"infos/env_index": rows % 2.0}))["steps"]
        == 25
    )


def test_a_recorded_policy_has_d4rls_layout_and_loads_back(train, tmp_path):
    folder, file = train(*POINT), tmp_path / "new/played.hdf5"
    record({"run": str(folder), "out": str(file), "episodes": 3})
    stored, rows = read(file), rlpipe.load(file)[:]
    assert {name: stored[name].shape[1:] for name in point_data()} == {n: a.shape[1:] for n, a in point_data().items()}
    assert (where(rows, "timeout"), where(rows, "terminal")) == ([19, 39, 59], [])
    torch.testing.assert_close(rows["action"], rlpipe.load_policy(folder)(rows["observation"]))
    torch.testing.assert_close(rows["next", "observation"][:, :1], rows["observation"][:, :1] + 0.1 * rows["action"])
    with pytest.raises(rlpipe.RlpipeError, match="exists already"):
        record({"run": str(folder), "out": str(file)})
    record({"run": str(folder), "out": str(tmp_path / "random.hdf5"), "episodes": 3, "epsilon": 1})
    assert read(tmp_path / "random.hdf5")["actions"].std() > 1


@pytest.mark.end_to_end
def test_the_collect_command_records_dict_observations_that_train_again(tmp_path):
    need("gym_pusht")
    task = ("task=pusht", "algo=tdmpc", "data.image_size=32", "eval.episodes=0", "online.max_steps=3")
    fit(*task, "train.steps=0", "online.steps=3", f"out={tmp_path / 'run'}")
    result = command(
        "rlpipe.collect", f"run={tmp_path / 'run'}", "episodes=2", "max_steps=4", "out=é.hdf5", cwd=tmp_path
    )
    assert "2 episodes (8 rows" in result.stdout, result.stderr
    assert rlpipe.load(tmp_path / "é.hdf5")[0]["next", "observation", "images", "image"].shape == (3, 32, 32)
    again = (f"data.path={tmp_path / 'é.hdf5'}", f"init={tmp_path / 'run'}", "train.steps=2", "online.steps=2")
    assert fit(*task, *again, f"out={tmp_path / 'again'}")["steps"] == 4


def test_collecting_refuses_an_environment_with_fewer_actions(train, tmp_path):
    run = train("algo=dqn", "action.count=3", "env.id=null", "eval.episodes=0")
    with pytest.raises(rlpipe.DataError, match=r"chooses among 3 actions, but there are Discrete\(2\)"):
        record({"run": str(run), "out": str(tmp_path / "new.hdf5"), "env.id": "PointDiscrete-v0"})
