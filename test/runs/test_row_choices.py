"""`data.best_fraction` and `data.qlearning_dataset`, by the rows that training is really given."""

import numpy as np
import pytest
import torch

import rlpipe
from helpers import arrays, read, summary, write


class Storage(rlpipe.Hook):
    def __init__(self, *keys):
        self.keys, self.seen = keys, set()

    def before_forward(self, stage, batch):
        self.seen |= set(map(tuple, torch.cat([batch[key].flatten(1) for key in self.keys], 1).tolist()))


@pytest.fixture
def episodes(tmp_path):
    """Four episodes, whose returns are 1, 10, 6 and 7. Discounted by a half they are 1, 2.5, 6 and 5."""
    data = arrays(range(9), timeouts=[0, 3, 6, 8]) | {"rewards": np.array([1, 0, 0, 10, 6, 0, 0, 3, 4], np.float32)}
    return f"data.path={write(tmp_path / 'four.hdf5', data)}"


@pytest.mark.parametrize(
    ("settings", "states"),
    [
        ("data.best_fraction=0.5 data.best_discount=0.5", [4, 5, 6, 7, 8]),
        ("data.best_fraction=0.7 data.best_discount=1", [1, 2, 3, 7, 8]),
        ("algo=bc_best", [1, 2, 3]),
    ],
)
def test_only_the_best_episodes_are_trained_on_and_give_the_statistics(train, episodes, settings, states):
    folder = train("algo=bc", episodes, "data.holdout=0", *settings.split(), hooks=[rows := Storage("observation")])
    assert sorted(state for (state,) in rows.seen) == states
    assert rlpipe.load_policy(folder).module.mean.item() == pytest.approx(np.mean(states))
    assert summary(folder)["dataset"]["best_episodes"] == (1 if settings == "algo=bc_best" else 2)


def test_validation_holds_out_one_of_the_best(train, episodes):
    train("algo=bc", episodes, "data.best_fraction=0.5", "data.best_discount=1", hooks=[rows := Storage("observation")])
    assert sorted(state for (state,) in rows.seen) in ([1, 2, 3], [7, 8])


@pytest.mark.heavy
@pytest.mark.d4rl
def test_the_qlearning_rows_are_those_of_the_d4rl_package(train, d4rl, tmp_path):
    data = arrays(range(12), terminals=[2], timeouts=[6, 11], successors=np.arange(12) + 0.5)
    rows = Storage("observation", "action", ("next", "observation"), ("next", "reward"), ("next", "terminal"))
    folder = train(f"data.path={write(tmp_path / 'd.hdf5', data)}", "data.qlearning_dataset=true", hooks=[rows])
    expected = d4rl.qlearning_dataset(None, read(tmp_path / "d.hdf5"))
    names = ("observations", "actions", "next_observations", "rewards", "terminals")
    assert rows.seen == set(map(tuple, np.column_stack([expected[name] for name in names]).tolist()))
    assert summary(folder)["dataset"]["rows"] == 10
    assert rlpipe.fit(f"resume={folder}", "train.steps=21")["dataset"]["rows"] == 10


@pytest.mark.parametrize("choice", ["data.best_fraction=0.5", "data.qlearning_dataset=true"])
def test_neither_goes_with_shards(train, choice):
    with pytest.raises(rlpipe.RlpipeError, match=r"data\.window"):
        train(choice, "data.window=1")


def test_a_given_buffer_is_never_silently_left_as_it_is(train):
    with pytest.raises(rlpipe.RlpipeError, match="from_env=False"):
        train("data.qlearning_dataset=true", data=rlpipe.load(arrays(range(5))))
