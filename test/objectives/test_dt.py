"""Decision Transformer: its network, its returns-to-go, and that it acts as it trains."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn

import rlpipe
from helpers import arrays, point_data, summary, tiny
from rlpipe.envs.evaluator import Evaluator
from rlpipe.envs.make import EnvSpec
from rlpipe.envs.multi_agent import AgentMapping
from rlpipe.runs.collect import record

NOW = {"return_to_go": [0]}


def agent(data, **changes):
    objective = rlpipe.make_objective("dt", rlpipe.load(data), **tiny("dt") | changes).eval()
    for weight in objective.parameters():
        weight.data.add_(0.3 * torch.randn_like(weight))
    return objective


def watch(objective):
    """Return a list that gets the first row's returns-to-go of each call."""
    seen = []
    objective.transformer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, :, 0].tolist()))
    return seen


def test_the_network_is_a_causal_pre_norm_transformer():
    net = agent(point_data(), layers=2, reward_scale=0.5).transformer
    returns, states, actions, steps = torch.randn(3, 4, 1), torch.randn(3, 4, 2), torch.randn(3, 4, 1), torch.arange(4)
    parts = [embed(part) for embed, part in zip(net.embeddings, (returns / 2, states, actions), strict=True)]
    tokens = torch.stack([part[:, t] + net.step_embedding.weight[t] for t in steps for part in parts], 1)
    tokens = net.first_norm(tokens)
    for block in net.blocks:
        layer = nn.TransformerEncoderLayer(16, 2, 16, 0, "gelu", batch_first=True, norm_first=True)
        layer.norm1, layer.self_attn.out_proj = block.attention_norm, block.mix
        layer.norm2, layer.linear1, _, layer.linear2 = block.feedforward
        for name in ("weight", "bias"):
            joined = torch.cat([getattr(part, name) for part in (block.query, block.key, block.value)])
            getattr(layer.self_attn, f"in_proj_{name}").data = joined
        tokens = layer(tokens, nn.Transformer.generate_square_subsequent_mask(12))
    expected = net.head(net.last_norm(tokens[:, [1, 4, 7, 10]])).tanh()
    torch.testing.assert_close(net(returns, states, actions, steps.expand(3, 4)), expected)


def test_dropout_drops_its_share_and_keeps_the_mean():
    dropped = agent(point_data(), dropout=0.25).train().transformer._drop(torch.ones(100_000))
    assert ((dropped == 0).float().mean(), dropped.mean()) == pytest.approx((0.25, 1), abs=0.01)


def test_returns_to_go_are_the_same_in_training_and_in_acting():
    objective = agent(data := arrays(range(5)), context=5)
    seen = watch(objective)
    objective(rlpipe.load(data, windows=objective.windows)[:])
    for reward in range(5):
        objective.policy(TensorDict(observation=torch.zeros(1), reward=torch.tensor([float(reward)])))
    assert seen[0] == seen[-1] == [15, 14, 12, 9, 5]


@pytest.mark.heavy
@given(st.lists(st.tuples(st.integers(-9, 9), st.booleans(), st.booleans()), min_size=1, max_size=12), st.booleans())
def test_a_return_to_go_stops_at_either_flag(rows, terminal_resets):
    rewards, terminals, timeouts = map(np.array, zip(*rows, strict=True))
    blank = np.zeros((len(rows), 1))
    flags = {"terminals": terminals, "timeouts": timeouts, "terminal_resets": terminal_resets}
    recording = rlpipe.Recording(source="made", observations=blank, actions=blank, rewards=rewards * 1.0, **flags)
    expected = [0]
    for reward, terminal, timeout in reversed(rows):
        expected.insert(0, reward + (0 if terminal or timeout else expected[0]))
    assert rlpipe.load(recording, windows=NOW)[:]["return_to_go"].flatten().tolist() == expected[:-1]


def test_padding_adds_nothing_to_the_loss():
    objective = agent(data := arrays(range(2)))
    batch = rlpipe.load(data, windows=objective.windows)[:]
    errors = (objective.policy.replay(batch) - objective.policy.to_unit(batch["action"])).square()
    torch.testing.assert_close(objective(batch)["loss_actor"], (errors[0, :2].sum() + errors[1, 0, 0]) / 3)


@pytest.mark.heavy
def test_it_acts_as_it_would_be_trained_on_its_own_episodes(train, tmp_path):
    folder = train("algo=dt", "env.id=Point-v0", "eval.episodes=0", "algo.lr=0.03", "algo.target_return=-3")
    record({"run": str(folder), "out": str(tmp_path / "own.hdf5"), "episodes": 2})
    policy = rlpipe.load_policy(folder)
    windows = rlpipe.load(tmp_path / "own.hdf5", windows=policy.chunk_spec.windows)[:]
    totals = windows["return_to_go"][::20, 0].repeat_interleave(20, 0)
    windows["return_to_go"] += -3 - totals[:, None]
    replayed, whole = policy.from_unit(policy.replay(windows)), windows["mask", "action"][:, -1]
    torch.testing.assert_close(replayed[whole, -1], windows["action"][whole, -1])
    torch.testing.assert_close(replayed[::20], windows["action"][::20])


@pytest.mark.parametrize(
    "spec", [EnvSpec("Point-v0"), AgentMapping("Point-v0", {}, 1, {}, {})], ids=["alone", "in a team"]
)
def test_evaluation_counts_the_return_down(spec):
    objective = agent(point_data(), context=20, target_return=7.0)
    seen = watch(objective)

    def earned(steps):
        evaluator = Evaluator([spec], episodes=1, batch_size=1, seed=0, max_steps=steps)
        return evaluator(objective.policy, torch.device("cpu"))["return_mean"]

    before_the_last_step = earned(5)
    earned(6)
    assert (seen[-1][0], seen[-1][5]) == pytest.approx((7, 7 - before_the_last_step))


def test_a_reset_clears_one_environment_and_a_missing_reward_is_named_once(caplog):
    policy, observation = agent(point_data()).policy, torch.randn(2, 2)
    first = policy(observation)
    for _ in range(5):
        policy(torch.randn(2, 2))
    assert caplog.text.count("got no 'reward'") == 1
    inputs = TensorDict(observation=observation, is_init=torch.tensor([True, False]), reward=torch.ones(2))
    assert torch.isclose(policy(inputs)["action"], first).flatten().tolist() == [True, False]


def test_by_default_it_asks_for_the_best_recorded_return_and_validates_on_recorded_histories(train):
    result = summary(folder := train("algo=dt"))
    assert result["acting"]["target_return"] == pytest.approx(point_data()["rewards"].reshape(100, 20).sum(1).max())
    assert 0.8 < result["validation"]["action_error"] < 1.2  # the pushes are uniform from -2 to 2
    assert rlpipe.load_policy(folder, target_return=5).acting == {"target_return": 5}
    with pytest.raises(rlpipe.RlpipeError, match="must be a number"):
        rlpipe.load_policy(folder, target_return="high")


def test_it_needs_rewards_and_recorded_episodes(train):
    with pytest.raises(rlpipe.DataError, match=r"set online\.steps=0"):
        train("algo=dt", "env.id=Point-v0", "online.steps=5", "eval.episodes=0")
    blank = np.zeros((4, 1))
    with pytest.raises(rlpipe.DataError, match="with rewards"):
        rlpipe.make_objective("dt", rlpipe.load(rlpipe.Recording(source="made", observations=blank, actions=blank)))
