import itertools

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlpipe
from helpers import fit, learned, tiny
from recordings import write_comde
from rlpipe.envs.sims import lamps
from rlpipe.runs.collect import record
from rlpipe.tasks import skills_demo


@pytest.fixture
def data(tmp_path):
    return write_comde(tmp_path / "data")


def make(data, **changes):
    objective = rlpipe.make_objective("comde", rlpipe.load(data), **tiny("comde") | changes).eval()
    return objective, rlpipe.load(data, windows=objective.windows)[:5]


@pytest.mark.heavy
def test_each_listed_module_has_its_own_optimiser(data, tmp_path):
    for modules in (["low_policy"], ["low_policy", "termination", "seq2seq"]):
        out = tmp_path / str(len(modules))
        fit(f"data.path={data}", "algo=comde", f"algo.modules={modules}", f"out={out}", "train.steps=2")
        assert list(learned(out)["optimizers"]) == [f"{number}/actor.{name}" for number, name in enumerate(modules)]
        assert {
            name.split(".")[1] for name in learned(out)["objective"] if name.startswith("actor.") and "weight" in name
        } == set(modules)


def test_losses_and_tallies_by_hand(data):
    objective, batch = make(data, widen=1)
    actor = objective.actor
    with torch.no_grad():
        for head, bias in (
            (actor.low_policy.head, [0, 0]),
            (actor.termination.head, [0, np.log(3)]),
            (actor.seq2seq.head, [0, 0, np.log(5), 0]),
        ):
            head.weight.zero_(), head.bias.copy_(torch.tensor(bias))
    losses = objective(batch)
    assert losses["loss_low_policy"].item() == pytest.approx(np.mean(np.linspace(-1, 1, 5) ** 2))
    # Ends in steps 1 and 4, widened to 0 and 3. The model says "end" at odds of 3 to 1.
    assert losses["loss_termination"].item() == pytest.approx(-(4 * np.log(3 / 4) + np.log(1 / 4)) / 5)
    # The tokens are 2, 0 and the end. The model gives skill 2 five eighths, so it plans 2, 2 and ends by length.
    assert losses["loss_seq2seq"].item() == pytest.approx(-(np.log(5 / 8) + 2 * np.log(1 / 8)) / 3)
    assert {name: tuple(map(int, pair)) for name, pair in objective.tallies(batch).items()} == {
        "termination_accuracy": (4, 5),
        "termination_precision": (4, 5),
        "termination_recall": (4, 4),
        "token_accuracy": (10, 15),
    }


def test_the_planner_sees_no_later_target(data):
    objective, batch = make(data)
    source, requirement = batch["info", "source_skills"][:1], batch["info", "sequential_requirement"][:1]
    first, second = (objective.actor.next_skills(source, requirement, torch.tensor([[2, last]])) for last in (0, 1))
    torch.testing.assert_close(first[:, :2], second[:, :2])
    assert not torch.allclose(first[:, 2], second[:, 2])


def test_rollouts_advance_by_the_termination_model_in_each_environment(data, monkeypatch):
    objective, _ = make(data, modules=["low_policy", "termination"], shortest_skill=2)
    policy, performed = objective.policy, []
    monkeypatch.setattr(
        objective.actor, "ending", lambda state, first, _: torch.cat([first, state], 1)
    )  # once it moves
    objective.actor.register_forward_pre_hook(
        lambda _, inputs: performed.append((inputs[1].tolist(), inputs[3].tolist()))
    )
    infos = {"target_skills": [[2, 0, 1], [1, 2, -1]], "non_functionality": [0, 0], "parameters": [[10, 11, 12]] * 2}
    for step, states in enumerate([(0, 0), (1, 0), (2, 0), (2, 1), (3, 2), (4, 3), (5, 4), (6, 5)]):
        inputs = {"observation": torch.tensor(states)[:, None], "is_init": torch.tensor([step in (0, 7), step == 0])}
        policy(TensorDict(inputs | {("info", name): torch.tensor(value) for name, value in infos.items()}, [2]))
    assert [skills for skills, _ in performed] == [[2, 1], [2, 1], [0, 1], [0, 1], [0, 2], [1, 2], [1, 2], [2, 2]]
    assert all(parameters == [10 + skill for skill in skills] for skills, parameters in performed)


def test_a_users_table_is_used_and_stored_in_the_policy(data, tmp_path):
    skills, table = np.arange(20.0).reshape(4, 5), tmp_path / "table.npz"
    np.savez(table, skills=skills, reverse=np.full(5, 7.0))
    fit(f"data.path={data}", "algo=comde", f"algo.table={table}", f"out={tmp_path / 'run'}", "train.steps=2")
    np.savez(table, skills=skills[:2])
    actor = rlpipe.load_policy(tmp_path / "run").module.actor
    assert actor.vectors(torch.tensor([3, -1])).tolist() == [skills[3].tolist(), [0] * 5]
    assert actor.table[1].tolist() == [7] * 5
    with pytest.raises(rlpipe.DataError, match="a row for each of the data's 3 skills"):
        make(data, table=str(table))


def test_other_data_is_refused_by_name(train, tmp_path):
    with pytest.raises(rlpipe.DataError, match="comde needs data in ComDe's layout"):
        fit(f"data.path={train() / '../point.hdf5'}", "algo=comde", f"out={tmp_path / 'other'}")


def test_the_demonstrations_never_show_an_order_that_evaluation_asks_for():
    env, asked = lamps.Lamps(), set()
    for seed in range(300):
        env.reset(seed=seed)
        asked |= {tuple(env.target), tuple(env.source)}
    demonstrations = list(itertools.islice(skills_demo.successes(), 100))
    assert not asked & {
        tuple(each[name]) for each in demonstrations for name in ("target_skills", "source_skills/video1")
    }
    assert {each["sequential_requirement"].split()[0] for each in demonstrations} == {
        "sequential",
        "reverse",
        "replace",
    }
    assert all(
        each["rewards"].sum() == each["skills_done"].sum() == len(each["target_skills"]) for each in demonstrations
    )


def test_the_wind_moves_the_drone_and_a_wrong_lamp_ends_the_episode():
    env = lamps.Lamps()
    start, info = env.reset(seed=1)
    wind, wrong = info["parameters"][env.target[0]], env.target[1]
    assert wind
    np.testing.assert_allclose(env.step(np.zeros(3))[0][:2] - start[:2], [0.12 * wind, 0], atol=1e-6)
    env.position = lamps.PLACES[wrong]
    assert env.step(np.array([0, 0, 1]))[1:] == (0, True, False, {"success": False})


@pytest.mark.heavy
def test_it_learns_to_follow_orders_that_it_never_saw(tmp_path, monkeypatch):
    monkeypatch.setenv("RLPIPE_HOME", str(tmp_path))
    monkeypatch.setattr(skills_demo, "FILES", 100)
    options = ("task=skills-demo", "data.window=null", "device=cpu", "eval.every=0", "eval.video=false")
    acting = ("algo.modules=[low_policy,termination]", "train.steps=600", "algo.policy_lr=0.01", "algo.hidden=[64,64]")
    result = rlpipe.fit(*options, *acting, "train.batch_size=256", "eval.episodes=20", f"out={tmp_path / 'run'}")
    assert result["eval"]["success_rate"] >= 0.6
    assert min(result["validation"][f"termination_{name}"] for name in ("precision", "recall")) > 0.9
    _, episodes = record({"run": str(tmp_path / "run"), "out": str(tmp_path / "played.hdf5"), "episodes": 3})
    assert max(episodes)[0] >= 2
    planning = ("algo.modules=[low_policy,seq2seq]", "train.steps=100", "train.batch_size=32", "algo.planner_lr=0.004")
    result = rlpipe.fit(*options, *planning, "eval.episodes=0", f"out={tmp_path / 'planner'}")
    assert result["validation"]["token_accuracy"] > 0.5  # from 90 examples; guessing gives one in seven
