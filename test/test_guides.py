"""The code, commands and links in README.md and docs/."""

import contextlib
import functools
import importlib
import inspect
import re
import shlex
import shutil
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser

import rlpipe
from helpers import ROOT, command, fit, summary
from recordings import frame, write_aloha
from rlpipe import formats
from rlpipe.config import compose
from rlpipe.objectives.td3_bc import TD3BC
from rlpipe.runs import resume
from rlpipe.tasks import demo

PAGES = {page.stem: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
STORED_RUN = ROOT / "test/fixtures/run-format-1/td3_bc"
BLOCK = re.compile(r"(?:^`(\S+)`:\n\n)?^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
"""A block that follows a line with just a path and a colon is that file."""


def blocks(page, language):
    return [text for path, kind, text in BLOCK.findall(PAGES[page].read_text()) if kind == language and not path]


def prose(path):
    return BLOCK.sub("", path.read_text())


def commands(page):
    """Return the words of each shell line, and of each command in the text that has no placeholder."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    inline = re.findall(r"`((?:python|make) [^`]+)`", prose(PAGES[page]))
    lines += [line for line in inline if line.startswith("make") or not re.search(r"[A-Z]{3}|^python -m \S+$", line)]
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def run_python(page, **names):
    exec("\n".join(blocks(page, "python")), names)
    return names


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(autouse=True)
def new_user(tmp_path, home, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RLPIPE_HOME", str(home))
    monkeypatch.setattr(demo, "ROWS_BY_POLICY", [100] * 4)


def test_every_page_with_python_has_its_test():
    here = {"README", "architecture", "audit", "extending", "formats", "migrating", "python", "robots"}
    assert {page for page in PAGES if blocks(page, "python")} == {*here, "export"}  # policies/test_export.py


@pytest.mark.parametrize("page", ["README", "python", "migrating"])
def test_a_pages_python_runs(page):
    assert run_python(page)["batch"]["observation"].shape == (256, 17)


def test_the_audit_page_loads_data_with_its_repairs():
    rows = len(rlpipe.load("walker2d-demo"))
    with mock.patch("subprocess.run", lambda words, **_: command(*words[2:])):  # forked, to spare PyTorch's import
        assert len(run_python("audit")["buffer"]) == rows


def test_the_formats_page_has_the_shapes_of_its_windows(tmp_path):
    write_aloha(tmp_path / "my_episodes", joints=14)
    batch = run_python("formats", rlpipe=rlpipe)["batch"]
    assert f"# {tuple(batch['action'].shape)}, {tuple(batch['mask', 'action'].shape)}" in blocks("formats", "python")[0]


def test_the_architecture_page_quotes_the_real_stages():
    assert blocks("architecture", "python") == [textwrap.dedent(inspect.getsource(TD3BC.stages))]


def test_the_robots_page_leads_from_recordings_to_a_control_loop(tmp_path):
    write_aloha(tmp_path / "my_episodes")
    sent = []
    names = {"robot": SimpleNamespace(read=lambda: (np.zeros(4), {"top": frame(0)}), send=sent.append)}
    look, act = blocks("robots", "python")
    exec(look, names)
    fit(*next(words[3:] for words in commands("robots") if "algo=act_small" in words), "train.steps=2")
    exec(act, names)
    assert (tmp_path / "top.png").exists()
    assert np.shape(sent) == (400, 4)


def test_the_guides_algorithm_format_and_hooks_work(tmp_path, monkeypatch):
    shutil.copytree(compose.CONFIG_FOLDER, "configs")
    for path, _, text in BLOCK.findall(PAGES["extending"].read_text()):
        if path:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(text)
    monkeypatch.setattr(compose, "CONFIG_FOLDER", tmp_path / "configs")
    monkeypatch.setattr(formats, "modules", functools.cache(formats.modules.__wrapped__))
    for package in (formats, rlpipe.objectives):
        added = tmp_path.joinpath(*package.__name__.split("."))
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(added)])

    assert 15 < run_python("extending")["summary"]["steps"] < 2000
    overrides = commands("extending")[0][3:]
    fit(*overrides, "task=custom", "data.path=walk.csv", "data.holdout=0", "train.steps=100", "out=run")
    assert summary(tmp_path / "run")["algo"] == "robust_bc"
    actions = rlpipe.load_policy("run")(torch.tensor([[0, 0], [7.0, 0]]))
    assert actions.flatten().tolist() == pytest.approx([0.5, -1], abs=0.25)


class Accepted(Exception):
    """A command has checked its arguments, and would now set to work."""


def check_training(words):
    given = compose.parse(
        overrides := compose.quote_paths([word for word in words if "=" in word], sweep="-m" in words)
    )
    if "resume" in given:
        resume.resumed_settings(STORED_RUN, given)
        return
    choices = [
        [f"{each.get_key_element()}={value}" for value in each.sweep_string_iterator()]
        if each.is_sweep_override()
        else [each.input_line]
        for each in OverridesParser.create().parse_overrides(overrides)
    ]
    jobs = max(map(len, choices))
    assert jobs == 1 or "-m" in words
    for job in range(jobs):  # each value once
        compose.compose([values[job % len(values)] for values in choices])


def check_another_command(name, words):
    module = importlib.import_module(name)
    # A command with flags has parsed them when it enters `as_command`. The others check their settings inside it.
    entered = mock.Mock(side_effect=Accepted) if hasattr(module, "argparse") else contextlib.nullcontext
    with (
        mock.patch.object(sys, "argv", [name, *(re.sub("^run=.*", f"run={STORED_RUN}", word) for word in words)]),
        mock.patch.object(module, "as_command", entered),
        mock.patch("signal.signal"),
        mock.patch("rlpipe.runs.evaluate.load_for_acting", side_effect=Accepted),
        mock.patch("rlpipe.runs.collect.load_for_acting", side_effect=Accepted),
        mock.patch("rlpipe.runs.demonstrations.make_env", side_effect=Accepted),
        pytest.raises(Accepted),
    ):
        module._main()


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_a_pages_commands_are_accepted(page):
    makefile = (ROOT / "Makefile").read_text()
    for program, *words in commands(page):
        if program == "make":
            for word in words:
                name, assigns, _ = word.partition("=")
                assert f"$({name})" in makefile if assigns else f"\n{name}:" in makefile, word
        elif program == "python" and words[0] != "-m":
            assert (ROOT / words[0]).is_file()
        elif program in ("python", "torchrun"):
            name, *words = words[words.index("-m") + 1 :]
            if name != "rlpipe.train":
                check_another_command(name, words)
            elif page != "extending":  # whose algorithm exists only in its own test
                check_training(words)
        else:
            assert program in ("source", "apt-get", "pip")


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES.values():
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []
