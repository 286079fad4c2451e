from collections import Counter

import pytest

from helpers import need, read
from rlpipe.envs.make import make_env
from rlpipe.tasks import TASKS
from rlpipe.tasks.checksums import CHECKSUMS

pytestmark = pytest.mark.d4rl

PUBLISHED = {name: task for name, task in TASKS.items() if task.urls and not task.is_ogbench}


def test_names_addresses_and_scores_are_d4rls(d4rl):
    others = ("flow", "carla", "bullet", "minigrid", "maze2d-eval")
    assert set(PUBLISHED) == {name for name in d4rl.infos.DATASET_URLS if not name.startswith(others)}
    for name, task in PUBLISHED.items():
        assert task.urls[0] == d4rl.infos.DATASET_URLS[name]
        scored = name.replace("random-expert", "random")  # d4rl lists no scores for that one
        assert task.reference_returns == (d4rl.infos.REF_MIN_SCORE[scored], d4rl.infos.REF_MAX_SCORE[scored])


def test_file_names_are_unique_and_every_checksum_has_a_task():
    names = Counter(task.file_name for task in TASKS.values() if not task.relabel)
    assert set(names.values()) == {1}
    assert len(CHECKSUMS) == 18
    assert set(CHECKSUMS) <= set(names)


@pytest.mark.parametrize(
    ("name", "observation", "action"),
    [
        ("halfcheetah-medium-v2", 17, 6),
        ("hopper-medium-v0", 11, 3),
        ("walker2d-medium-v1", 17, 6),
        ("ant-medium-v2", 111, 8),
        ("pen-human-v1", 45, 24),
        ("door-human-v0", 39, 28),
        ("hammer-cloned-v1", 46, 26),
        ("relocate-expert-v1", 39, 30),
    ],
)
def test_environments_have_the_datas_sizes(name, observation, action):
    if TASKS[name].env.id.startswith("Adroit"):
        need("gymnasium_robotics")
    with make_env(TASKS[name].env) as env:
        assert (env.reset(seed=0)[0].shape, env.action_space.shape) == ((observation,), (action,))


def test_the_ants_contact_forces_are_zero_in_data_and_environment(real_files):
    assert not read(real_files / "ant_medium-v2.hdf5")["observations"][:, 27:].any()
    with make_env(TASKS["ant-medium-v2"].env) as env:
        env.reset(seed=0)
        observations = [env.step(env.action_space.high)[0] for _ in range(20)]
    assert all(observation[:27].any() and not observation[27:].any() for observation in observations)
