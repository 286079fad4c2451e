from unittest import mock

import pytest
import yaml

import rlpipe
from lerobot_edits import edit_episodes, edit_rows
from recordings import write_lerobot
from rlpipe.formats.reader import READER_VERSION

pytestmark = pytest.mark.heavy


def train(data, out, *more, version=READER_VERSION):
    settings = ("algo=bc", "task=custom", f"data.path={data}", f"out={out}", "train.steps=2", "data.holdout=0")
    with mock.patch("rlpipe.config.compose.READER_VERSION", version):
        rlpipe.fit(*settings, "compile=false", "algo.hidden=[8]", "train.batch_size=4", *more)
    return out


def resume(run):
    return rlpipe.fit(f"resume={run}", "train.steps=3")["steps"]


def recorded(run):
    return yaml.safe_load((run / "config.yaml").read_text())["data"]["columns_read"]


def with_gripper(root):
    return edit_rows(root, lambda _, rows: {"action.gripper": rows % 2})


def test_a_run_records_its_columns_and_names_those_that_changed(tmp_path):
    run = train(data := write_lerobot(tmp_path / "set", "v2.1", video=False), tmp_path / "run")
    assert recorded(run).items() >= {"observation": ["observation.state"], "action": ["action"], "cameras": []}.items()
    with_gripper(data)
    with pytest.raises(rlpipe.DataError, match=r"Its action was \['action'\], and is \['action', 'action.gripper'\]"):
        resume(run)


def test_an_older_run_keeps_the_columns_that_its_release_chose(tmp_path, caplog):
    data = with_gripper(write_lerobot(tmp_path / "set", "v2.1", video=False))
    run = train(data, tmp_path / "run", version=1)
    assert (resume(run), recorded(run)["action"], "WARNING" in caplog.text) == (3, ["action"], False)
    edit_rows(data, lambda _, rows: {"action": [[row, 0.0] for row in rows]})
    with pytest.raises(rlpipe.DataError, match="differs from the data that the run was trained on"):
        resume(run)


@pytest.mark.parametrize("version", [1, 2])
def test_only_an_older_run_resumes_on_corrected_rows(tmp_path, caplog, version):
    """Version 1 skipped an episode that was listed under the wrong file, as if the file were not there."""
    data = edit_episodes(write_lerobot(tmp_path / "set", "v3.0", video=False), {"data/file_index": [0, 0, 0]})
    hidden = (table := data / "data/chunk-000/file-001.parquet").rename(tmp_path / "hidden")
    run = train(data, tmp_path / "run", "data.skip_damaged=true", version=version)
    hidden.rename(table)
    if version == 1:
        assert resume(run) == 3
        assert "The run goes on with the corrected rows" in caplog.text
    else:
        with pytest.raises(rlpipe.DataError, match="differs from the data"):
            resume(run)
