"""Readers from other packages, which are installed in a temporary folder."""

import os
import subprocess
import sys

import pytest

import rlpipe
from helpers import arrays, column, write

READER = """
import numpy as np
import rlpipe

OPTIONS = ["columns"]

def matches(path):
    return path.suffix == ".walk"

def read(path, options, columns=None):
    def episode(line):
        if not line[0].isdigit():
            raise rlpipe.DataError(f"{path}: {line!r} is no episode")
        steps = np.array(line.split(), float)
        more = {"episode_lengths": [len(steps)], "metadata": {"given": columns}}
        return rlpipe.Recording(source=str(path), observations=steps, actions=steps, **more)

    return options.each(path.read_text().splitlines(), episode)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay a distribution out as an installer does."""
    modules = []

    def install(name, code, entry=None):
        modules.append(module := f"lab_{len(modules)}")
        (info := tmp_path / f"site{len(modules)}/{module}-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[rlpipe.readers]\n{name} = {entry or module}\n")
        (info.parent / f"{module}.py").write_text(code)
        monkeypatch.syspath_prepend(info.parent)

    (tmp_path / "a.walk").write_text("1 2\n3")
    yield install
    for module in modules:
        sys.modules.pop(module, None)


def test_a_reader_is_found_by_content_or_by_name_and_gets_its_options(tmp_path, install):
    install("walk", READER)
    assert column(rlpipe.load(tmp_path / "a.walk")[:], "episode") == [0, 0, 1]
    (other := tmp_path / "b.txt").write_text("4\nbroken")
    with pytest.raises(rlpipe.DataError, match="'broken' is no episode"):
        rlpipe.load(other, format="walk")
    buffer = rlpipe.load(other, format="walk", skip_damaged=True, columns={"action": "x"})
    assert (len(buffer), buffer.metadata["given"]) == (1, {"action": ["x"]})


def test_it_comes_before_the_readers_of_any_hdf5_file(tmp_path, install):
    code = READER.replace('".walk"', '".h5"').replace("path.read_text()", '"7"')
    install("lab", code)
    assert column(rlpipe.load(write(tmp_path / "a.h5", {"joints": [1]}))[:], "action") == [7]


@pytest.mark.parametrize(
    ("code", "entry", "cause"),
    [
        ("import not_installed", None, "ModuleNotFoundError"),
        ("def matches(:", None, "SyntaxError"),
        ("raise SystemExit(1)", None, "SystemExit"),
        ("", "lab_1:absent", "AttributeError"),
        ("def matches(path): return True", None, "has no function 'read'"),
        ("def matches(path): return 1 / 0\nread = print", None, "ZeroDivisionError"),
    ],
)
def test_a_broken_one_is_named_and_breaks_no_other(tmp_path, install, caplog, code, entry, cause):
    install("walk", READER)
    install("broken", code, entry)
    clean = write(tmp_path / "a.hdf5", arrays([0, 1], terminals=[1]))
    assert (len(rlpipe.load(clean)), len(rlpipe.load(tmp_path / "a.walk"))) == (2, 3)
    (warning,) = [message for message in caplog.messages if "broken" in message and "lab_1" in message]
    assert cause in warning
    with pytest.raises(rlpipe.DataError, match="the reader 'broken' of the package lab_1"):
        rlpipe.load(clean, format="broken")


def test_a_built_in_name_is_kept_and_a_wrong_result_is_blamed(tmp_path, install, caplog):
    install("d4rl", READER)
    install("walk", READER + "\ndef read(path, options): yield {}")
    assert len(rlpipe.load(write(tmp_path / "a.hdf5", arrays([0, 1], terminals=[1])), format="d4rl")) == 2
    assert "another reader has that name" in caplog.text
    with pytest.raises(rlpipe.DataError, match=r"package lab_1 cannot read .*it gave a dict"):
        rlpipe.load(tmp_path / "a.walk")


@pytest.mark.slow
def test_a_package_that_pip_has_installed_serves_the_commands(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "lab_reader.py").write_text(READER)
    settings = (
        '[project]\nname = "lab-reader"\nversion = "1"\n[project.entry-points."rlpipe.readers"]\nwalk = "lab_reader"'
    )
    (project / "pyproject.toml").write_text(settings)
    (tmp_path / "a.walk").write_text("1 2\n3")
    offline = "--quiet", "--no-index", "--no-build-isolation", "--no-deps"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path / "site", project], check=True
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}
    convert = [sys.executable, "-m", "rlpipe", "convert", "a.walk", "copy.hdf5", "--to", "d4rl"]
    subprocess.run(convert, cwd=tmp_path, env=env, check=True)
    assert column(rlpipe.load(tmp_path / "copy.hdf5")[:], "action") == [1, 2, 3]
