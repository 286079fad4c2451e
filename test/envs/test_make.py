"""Making environments from a user's settings."""

import gymnasium
import pytest

import rlpipe
from rlpipe.envs.make import EnvSpec, make_env


@pytest.mark.parametrize(
    "spec",
    [
        EnvSpec("FrozenLake-v1", {"map_name": "9x9"}),
        EnvSpec("CartPole-v1", {"max_episode_steps": 0}),
        EnvSpec("CartPole-v1", {"colour": "red"}),
        EnvSpec("a:b:c"),
    ],
)
def test_whatever_an_environment_raises_for_its_settings_names_it(spec):
    with pytest.raises(rlpipe.RlpipeError, match=f"cannot make the environment '{spec.id}'"):
        make_env(spec)


def test_padding_appends_zeros_to_one_vector_and_refuses_other_observations():
    padded, plain = make_env(EnvSpec("CartPole-v1", pad_observation=2)), gymnasium.make("CartPole-v1")
    assert padded.observation_space.shape == (6,)
    assert padded.reset(seed=0)[0].tolist() == [*plain.reset(seed=0)[0].tolist(), 0, 0]
    with pytest.raises(rlpipe.RlpipeError, match="pad_observation needs observations that are one vector, not Dict"):
        make_env(EnvSpec("Blackjack-v1", pad_observation=2, one_hot=False))
