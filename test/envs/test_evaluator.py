import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule

from helpers import Point
from rlpipe.envs.evaluator import Evaluator
from rlpipe.envs.make import EnvSpec

CPU = torch.device("cpu")
STILL = TensorDictModule(lambda observation: torch.zeros(len(observation), 1), ["observation"], ["action"])
STARTS = []


class Countdown(Point):
    """Lasts 1 to 5 steps, by its start. Each pays 1, and a start above 0 is a success on its first step alone."""

    def reset(self, **options):
        observation, info = super().reset(**options)
        self.left, self.fresh = 1 + int(5 * abs(self.position)), True
        STARTS.append(self.position)
        return observation, info

    def step(self, action):
        assert self.left > 0
        success, self.fresh = self.fresh and self.position > 0, False
        self.left -= 1
        return self.observe(), 1.0, self.left == 0, False, {"success": success}


gymnasium.register("Countdown-v0", Countdown, disable_env_checker=True)


def evaluate(policy=STILL, **options):
    STARTS.clear()
    results = Evaluator([EnvSpec("Countdown-v0")], **{"episodes": 6, "batch_size": 4, "seed": 0} | options)(policy, CPU)
    return results, list(STARTS)


def test_starts_are_distinct_and_do_not_depend_on_the_batch_size():
    results, starts = evaluate(batch_size=1)
    assert len(set(starts)) == 6
    assert evaluate(batch_size=2) == evaluate(batch_size=4) == evaluate(batch_size=9) == (results, starts)
    assert not set(evaluate(seed=1)[1]) & set(starts)


def test_results_are_those_of_the_episodes():
    results, starts = evaluate(reference_returns=(1, 5))
    lengths = [1 + int(5 * abs(start)) for start in starts]
    assert results == pytest.approx(
        {
            "episodes": 6,
            "return_mean": np.mean(lengths),
            "return_std": np.std(lengths),
            "max_reward_mean": 1,
            "length_mean": np.mean(lengths),
            "normalized_score": 100 * (np.mean(lengths) - 1) / 4,
            "success_rate": np.mean([start > 0 for start in starts]),
        }
    )
    assert evaluate(max_steps=1)[0]["return_mean"] == 1


def test_the_callers_rng_and_training_mode_are_left_alone():
    seen = []

    def act(observation, is_init):
        seen.append((policy.training, bool(is_init.all())))
        return torch.rand(len(observation), 1)

    policy = TensorDictModule(act, ["observation", "is_init"], ["action"])
    before = torch.get_rng_state()
    evaluate(policy, batch_size=6)
    assert torch.equal(torch.get_rng_state(), before)
    assert policy.training
    assert seen == [(False, True)] + [(False, False)] * (len(seen) - 1)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_budget_of_steps_ends_with_the_episode_that_reaches_it(batch_size):
    lengths = np.array([1 + int(5 * abs(start)) for start in evaluate(episodes=20)[1]])
    enough = int(np.argmax(lengths.cumsum() >= 17)) + 1
    assert evaluate(steps=17, batch_size=batch_size)[0] == evaluate(episodes=enough)[0]


def test_epsilon_is_the_share_of_random_actions(monkeypatch):
    taken, step = [], Countdown.step
    monkeypatch.setattr(Countdown, "step", lambda env, action: taken.append(action[0]) or step(env, action))
    evaluate(episodes=300, epsilon=0.25)
    assert np.mean(np.array(taken) != 0) == pytest.approx(0.25, abs=0.04)


def test_each_environment_has_its_own_results_and_all_count_together():
    results = Evaluator([EnvSpec("Countdown-v0"), EnvSpec("Point-v0")], episodes=6, batch_size=4, seed=0)(STILL, CPU)
    assert results["envs"]["Countdown-v0"] == evaluate()[0]
    assert results["episodes"] == 12
    assert results["return_mean"] == pytest.approx(np.mean([each["return_mean"] for each in results["envs"].values()]))
