import numpy as np
import pytest
import torch

import rlpipe
from helpers import arrays, assert_identical, fit
from rlpipe.buffers.augmentation import RandomShift
from rlpipe.buffers.batch_loader import BatchLoader
from rlpipe.buffers.samplers import Sampler
from rlpipe.buffers.windows import Windows
from rlpipe.runs.folder import RunFolder

TOP = ("observation", "images", "top")


def with_frames(side, state=True):
    frames = np.random.default_rng(0).integers(256, size=(12, 3, side, side), dtype=np.uint8)
    data = arrays(range(12), terminals=[5, 11])
    observations = {"images/top": frames} | ({"state": data["observations"]} if state else {})
    return rlpipe.Recording(source="frames", **data | {"observations": observations})


def test_a_shift_moves_a_whole_window_and_repeats_the_edge():
    frames = torch.arange(2 * 3 * 4 * 5, dtype=torch.uint8).view(2, 3, 4, 5)
    shifted = RandomShift(1)({TOP: frames.expand(200, -1, -1, -1, -1)}, np.random.default_rng(0))[TOP]
    padded = np.pad(frames, [(0, 0), (0, 0), (1, 1), (1, 1)], "edge")
    crops = {padded[..., top : top + 4, left : left + 5].tobytes() for top in range(3) for left in range(3)}
    assert {each.numpy().tobytes() for each in shifted} == crops


def test_a_transform_changes_no_drawn_row_and_repeats_by_update():
    sampler = Sampler(Windows(rlpipe.load(with_frames(8)).storage, ["action", TOP], {}), torch.arange(12))
    plain, shifted = (BatchLoader({sampler: 16}, seed=0, transforms=each) for each in ([], [RandomShift(2)]))
    assert_identical(shifted[3]["action"], plain[3]["action"])
    assert not torch.equal(shifted[3][TOP], plain[3][TOP])
    assert_identical(shifted[3], BatchLoader({sampler: 16}, seed=0, transforms=[RandomShift(2)])[3])


class Frames(rlpipe.Hook):
    seen = None

    def before_forward(self, stage, batch):
        self.seen = batch.get(TOP, None)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("overrides", "state", "shift"),
    [
        ((), True, None),
        (("data.cameras=[top]",), True, 1),
        ((), False, 1),
        (("encoder.shift=0",), False, 0),
        (("algo=bc",), False, 0),
    ],
)
@pytest.mark.parametrize("wrap", [lambda data: data, rlpipe.load])
def test_frames_are_read_when_asked_for_or_without_a_state_and_shifted_for_rl(tmp_path, overrides, state, shift, wrap):
    data = with_frames(16, state)
    fit(f"out={tmp_path}", "train.steps=1", *overrides, data=wrap(data), hooks=[hook := Frames()])
    assert RunFolder(tmp_path).recorded().encoder.shift == shift
    assert (TOP in rlpipe.load_policy(tmp_path).inputs) == (hook.seen is not None) == (shift is not None)
    if shift is not None:
        recorded = {frame.tobytes() for frame in data.observations["images/top"]}
        assert all(frame.numpy().tobytes() in recorded for frame in hook.seen) == (shift == 0)
