"""Commands import only the libraries that their work needs. One fresh interpreter runs them, the lightest first."""

import json
import subprocess
import sys
import warnings

import numpy as np
import pytest
from formats.layouts import LAYOUTS, random_episodes

from helpers import ROOT, SMALL, need, point_data, unavailable, write
from rlpipe.cli.main import COMMANDS
from rlpipe.data.conversion import TARGETS
from rlpipe.envs.renderer import choose_renderer
from rlpipe.imports import without_notices

PROGRAM = """
import contextlib, io, json, multiprocessing, sys

def record(status):
    print(json.dumps([status, sorted(sys.modules), multiprocessing.get_start_method(allow_none=True)]))

import rlpipe
record(0)
from rlpipe.cli.main import main
for sys.argv[1:] in json.loads(sys.stdin.read()):
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            main()
        record(0)
    except SystemExit as stop:
        record(stop.code)
rlpipe.load({"observations": [[0.0]], "actions": [[0.0]], "rewards": [0.0], "terminals": [True]})
record(0)
"""
HEAVY = {"torch", "tensordict", "torchrl", "mujoco", "cv2", "scipy", "huggingface_hub", "wandb", "onnx"}
HEAVY |= {"h5py", "pyarrow", "pandas", "av", "PIL", "gymnasium", "matplotlib", "hydra", "pydantic"}


@pytest.mark.end_to_end
def test_each_command_imports_what_it_needs_and_the_start_method_stays(tmp_path):
    episodes = random_episodes(np.random.default_rng(0), [3, 5])
    data = {name: layout(tmp_path / name, episodes) for name, layout in LAYOUTS.items()}
    steps = [
        *(([*words, "--help"], set()) for words in ([], ["audit"], ["convert"], ["ope"], ["report"])),
        (["audit", data["d4rl"]], {"h5py", "PIL", "gymnasium"}),  # to detect the format, and the task
        (["convert", data["d4rl"], "copy.hdf5", "--to=d4rl"], set()),
        *(([command, "--help"], {"hydra", "pydantic"}) for command in COMMANDS),
        (["report", ROOT / "test/fixtures/run-format-1/bc", "--csv=table.csv"], {"hydra", "pydantic"}),
        *((["audit", path], {"pyarrow", "pandas", "av"}) for path in data.values()),
        *((["convert", data["lerobot-v3.0"], f"to-{kind}", f"--to={kind}"], {"pandas"}) for kind in TARGETS),
        (["audit", data["aloha-jpeg"], "--html=audit.html"], {"matplotlib"}),
        (["report", ROOT / "test/fixtures/run-format-1/bc", "--html=new/report.html"], set()),
    ]
    commands = json.dumps([words for words, _ in steps], default=str)
    done = subprocess.run([sys.executable, "-c", PROGRAM], input=commands, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *records, after_load = map(json.loads, done.stdout.splitlines())

    before = set()
    for (words, allowed), (status, modules, method) in zip([(["import"], set()), *steps], records, strict=True):
        new, before = HEAVY.intersection(modules) - before, set(modules)
        finds_faults = words[0] == "audit" and status == 1
        assert (status == 0 or finds_faults, new - allowed, method) == (True, set(), None), (words, status)
    assert ("torchrl" in after_load[1], after_load[2]) == (True, None)
    assert all((tmp_path / name).stat().st_size for name in ("table.csv", "audit.html", "new/report.html"))


def test_a_program_may_render_between_importing_rlpipe_and_using_it():
    program = "import rlpipe, mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>'), 8, 8); import triton"
    need("triton")
    if not choose_renderer():
        unavailable("MuJoCo has no renderer")
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0


def test_only_the_deprecation_warnings_of_libraries_are_hidden(recwarn):
    with without_notices():
        for category, file in [(FutureWarning, np.__file__), (UserWarning, np.__file__), (FutureWarning, "mine.py")]:
            warnings.warn_explicit("a notice", category, file, 1)
    assert [(each.category, each.filename) for each in recwarn] == [
        (UserWarning, np.__file__),
        (FutureWarning, "mine.py"),
    ]


@pytest.mark.end_to_end
def test_training_from_states_needs_no_library_for_video_tables_diffusion_or_the_hub(tmp_path):
    absent = ["pyarrow", "av", "diffusers", "huggingface_hub", "torchvision"]
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); from rlpipe.cli.main import main; main()"
    run = [
        *SMALL,
        f"data.path={write(tmp_path / 'point.hdf5', point_data())}",
        "env.id=null",
        f"out={tmp_path / 'run'}",
    ]
    done = subprocess.run([sys.executable, "-c", program, "train", *run], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
