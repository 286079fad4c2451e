import numpy as np
import pytest

import rlpipe
from helpers import need
from rlpipe.envs.observing import robot_in
from rlpipe.envs.sims.metaworld import INSTRUCTIONS, MT10
from rlpipe.runs.demonstrations import demonstrate

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def installed():
    need("metaworld")


def test_a_seed_gives_a_start_and_its_first_frame_shows_it():
    with rlpipe.make_env("metaworld-drawer-open", image_size=48) as env:
        (first, info), (other, _) = env.reset(seed=1), env.reset(seed=2)
        moved = env.step(np.zeros(4))[0]
        again = env.reset(seed=1)[0]
    assert info == {"task": "Open the drawer"}
    np.testing.assert_equal(again, first)
    assert first["environment_state"][-3:].any()  # the goal
    frames = [each["images"]["corner4"].astype(int) for each in (first, other, moved)]
    assert abs(frames[2] - frames[1]).mean() < abs(frames[0] - frames[1]).mean() / 3


def test_demonstrations_have_their_instruction_and_end_at_a_success(tmp_path):
    demonstrate({"task": "metaworld-reach", "out": str(tmp_path), "episodes": 2, "cameras": []})
    buffer = rlpipe.load(tmp_path)
    assert (buffer.metadata["tasks"], buffer.metadata["fps"]) == ({0: INSTRUCTIONS["reach"]}, 80)
    last = buffer[:][buffer[:]["next", "done"][:, 0]]["observation"]
    assert ((last["state"][:, :3] - last["environment_state"][:, -3:]).norm(dim=1) < 0.1).tolist() == [True] * 2


@pytest.mark.slow
def test_every_task_is_named_and_mt10s_experts_succeed():
    import metaworld

    assert {f"{name}-v3" for name in INSTRUCTIONS} == set(metaworld.ALL_V3_ENVIRONMENTS)
    assert {f"{name}-v3" for name in MT10} == set(metaworld.env_dict.MT10_V3)
    assert len(set(INSTRUCTIONS.values())) == 50
    for name in MT10:
        with rlpipe.make_env(f"metaworld-{name}", cameras=[]) as env:
            assert robot_in(env).run_script(0) is not None
