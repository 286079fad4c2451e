"""The code, commands and links in README.md and docs/."""

import contextlib
import functools
import importlib
import inspect
import os
import re
import runpy
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

import rlpipe
from helpers import ROOT, command, fit, need, summary
from recordings import frame, write_aloha, write_lerobot
from rlpipe import formats
from rlpipe.cli.main import COMMANDS
from rlpipe.config import compose
from rlpipe.objectives.td3_bc import TD3BC
from rlpipe.runs import resume
from rlpipe.tasks import demo

PAGES = {page.stem: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
STORED_RUN = ROOT / "test/fixtures/run-format-1/td3_bc"
LOAD_THE_DEMO = ("episodes", "migrating", "python")
BLOCK = re.compile(r"(?:^`(\S+)`:\n\n)?^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
"""A block that follows a line with just a path and a colon is that file."""


def blocks(page, language):
    return [text for path, kind, text in BLOCK.findall(PAGES[page].read_text()) if kind == language and not path]


def prose(path):
    return BLOCK.sub("", path.read_text())


def commands(page):
    """Return the words of each shell line, and of each command in the text that has arguments but no placeholder.

    All ways to start one of rlpipe's commands become `rlpipe COMMAND`.
    """
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    inline = re.findall(r"`((?:python|make|rlpipe) [^`]+)`", prose(PAGES[page]))
    incomplete = r"[A-Z]{3}|\.\.\.|^(python -m|rlpipe) \S+$"
    lines += [line for line in inline if line.startswith("make") or not re.search(incomplete, line)]
    lines = [re.sub(r"^((python|torchrun .*?) -m rlpipe[. ]|\.venv/bin/rlpipe )", "rlpipe ", line) for line in lines]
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


@pytest.fixture
def own_files(tmp_path, monkeypatch):
    """Write the files of the page on extending, and forget their modules afterwards."""
    for path, _, text in BLOCK.findall(PAGES["extending"].read_text()):
        if path:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "mine")
    monkeypatch.setattr(formats, "modules", functools.cache(formats.modules.__wrapped__))
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path / "rlpipe/formats")])
    yield
    for name in ("robust_bc", "patches", "rlpipe.formats.step_table"):
        sys.modules.pop(name, None)


def test_every_page_with_python_has_its_test():
    here = {"architecture", "audit", "extending", "formats", "pixels", "robots", "tables", *LOAD_THE_DEMO}
    here |= {"goals", "serving", "simulators", "tutorial"}
    assert {page for page in PAGES if blocks(page, "python")} == {*here, "export"}  # policies/test_export.py


def test_the_simulators_page_makes_a_hopper():
    assert run_python("simulators")["observation"].shape == (11,)


@pytest.mark.heavy
@pytest.mark.parametrize("page", LOAD_THE_DEMO)
def test_a_pages_python_runs(page):
    assert run_python(page)["batch"]["observation"].shape == (256, 17)


@pytest.mark.end_to_end
@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_tutorial_leads_from_a_csv_to_a_better_policy(tmp_path, whole):
    (_, script, name, file), train, choose = commands("tutorial")
    task = runpy.run_path(ROOT / script)["TASKS"][name]()
    task.write(tmp_path / file, 20_000 if whole else 6000)
    shorter = [] if whole else ["train.steps=150", "eval.every=150", "log.every=150"]
    for words in ([*train, *shorter], choose):
        done = command(*words, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    best = done.stdout.splitlines()[-1].removeprefix("Best: ")
    assert best in blocks("tutorial", "python")[0] or not whole
    assert task.value(rlpipe.load_policy(best).act, episodes=200) > 0.9 * task.value()  # both are negated costs
    assert (tmp_path / "choice.html").exists()
    assert run_python("tutorial")["order"] >= 15


@pytest.mark.heavy
def test_the_pixels_page_learns_what_only_the_frames_show():
    names = run_python("pixels")
    assert names["policy"].act(names["frames"]).tolist() == names["sides"].tolist()


@pytest.mark.heavy
def test_the_audit_page_loads_data_with_its_repairs():
    def forked(words, **_):
        return command(*words[2 * (words[1] == "-m") :])

    rows = len(rlpipe.load("walker2d-demo"))
    with mock.patch("subprocess.run", forked):
        assert len(run_python("audit")["buffer"]) == rows


def test_the_formats_page_has_the_shapes_of_its_windows(tmp_path):
    write_aloha(tmp_path / "my_episodes", joints=14)
    batch = run_python("formats", rlpipe=rlpipe)["batch"]
    assert f"# {tuple(batch['action'].shape)}, {tuple(batch['mask', 'action'].shape)}" in blocks("formats", "python")[0]


@pytest.mark.heavy
def test_the_tables_page_leads_from_a_file_to_a_label():
    ((path, _, text),) = [block for block in BLOCK.findall(PAGES["tables"].read_text()) if block[0]]
    Path(path).write_text(text)
    with mock.patch("rlpipe.fit", functools.partial(rlpipe.fit, "train.steps=2")):
        names = run_python("tables")
    assert f"# {names['buffer'].metadata['names']['observation']}" in blocks("tables", "python")[0]
    assert names["offer"] in ("call", "email", "none")


def test_the_architecture_page_quotes_the_real_stages():
    assert blocks("architecture", "python") == [textwrap.dedent(inspect.getsource(TD3BC.stages))]


@pytest.mark.heavy
def test_the_robots_page_leads_from_recordings_to_a_control_loop(tmp_path):
    write_aloha(tmp_path / "my_episodes")
    sent = []
    names = {"robot": SimpleNamespace(read=lambda: (np.zeros(4), {"top": frame(0)}), send=sent.append)}
    look, act = blocks("robots", "python")
    exec(look, names)
    fit(*next(words[2:] for words in commands("robots") if "algo=act_small" in words), "train.steps=2")
    exec(act, names)
    assert (tmp_path / "top.png").exists()
    assert np.shape(sent) == (400, 4)


@pytest.mark.end_to_end
def test_the_serving_page_leads_from_a_recording_to_a_control_loop(tmp_path, word_counts, capsys):
    need("openpi_client")
    write_lerobot(tmp_path / "my_recording", "v3.0")
    audit, train, serve, (_, client, _, _, *prompt) = [words for words in commands("serving") if words[0] != "pip"][:4]
    assert "0 errors, 0 warnings" in command(*audit, cwd=tmp_path).stdout
    fit(*train[2:], "train.steps=2", "train.batch_size=4")
    start = [sys.executable, "-m", *serve[:-1], "0"]
    with subprocess.Popen(
        start, stdout=subprocess.PIPE, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)}
    ) as server:
        try:
            port, sent = server.stdout.readline().strip().rpartition(":")[2], []
            with mock.patch.object(sys, "argv", [client, "--port", port, "--steps", "6", *prompt]):
                runpy.run_path(ROOT / client, run_name="__main__")
            robot = SimpleNamespace(read=lambda: (np.zeros(2), {"image": frame(0)}), send=sent.append)
            exec(blocks("serving", "python")[0].replace("8000", port), {"robot": robot})
        finally:
            server.terminate()
    assert "Ran 6 steps" in capsys.readouterr().out
    assert np.shape(sent) == (4, 2)
    assert -11 <= np.min(sent) <= np.max(sent) <= 0


@pytest.mark.end_to_end
def test_the_goals_page_leads_from_nothing_to_videos(tmp_path):
    need("ogbench")
    _, collect, train = commands("goals")
    assert command(*collect[:3], "episodes=1", collect[-1], cwd=tmp_path).returncode == 0
    fit(*train[2:], "train.steps=1", "eval.episodes=1", "eval.max_steps=2")
    assert len(list(tmp_path.glob("runs/maze/videos/*.mp4"))) == 5
    assert run_python("goals")["observation"].shape == (2,)


@pytest.mark.heavy
def test_the_guides_algorithm_encoder_hooks_and_format_work(tmp_path, own_files):
    assert 15 < run_python("extending")["summary"]["steps"] < 2000
    own = ("--config-dir=mine", "algo=robust_bc", "algo.lr=0.01", "train.steps=50")
    fit(*own, "data.path=walk.csv", "data.holdout=0", "out=run")
    assert summary(tmp_path / "run")["algo"] == "robust_bc"
    policy = rlpipe.load_policy("run", objective=sys.modules["robust_bc"].RobustBC)
    assert policy.act([[0, 0], [7, 0]]).flatten().tolist() == pytest.approx([0.5, -1], abs=0.25)

    write_aloha(tmp_path / "my_episodes")
    fit(*next(words[2:] for words in commands("extending") if "out=runs/patches" in words), "train.steps=1")
    policy = rlpipe.load_policy("runs/patches", encoder=sys.modules["patches"].Patches)
    assert [each[3].out_features for each in policy.modules() if type(each).__name__ == "Patches"] == [16]


@pytest.mark.slow
def test_the_guides_commands_train_resume_evaluate_and_export(tmp_path, own_files):
    need("onnxruntime")
    write_aloha(tmp_path / "my_episodes")
    rlpipe.load("walker2d-demo")  # collected here, where the demo is small
    for words in commands("extending"):
        if words[0] == "rlpipe":
            done = command(*words, cwd=tmp_path)
            assert done.returncode == 0, done.stderr
    assert summary(tmp_path / "runs/robust")["steps"] == 200
    assert (tmp_path / "policy.onnx").exists()


class Accepted(Exception):
    """A command has checked its arguments, and would now set to work."""


def check_training(words):
    words = [word for word in words if "${hydra:" not in word]  # only a running job can fill those in
    words, search_path = compose.use_config_dir(words)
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
        compose.compose([*search_path, *(values[job % len(values)] for values in choices)])


def check_another_command(name, words):
    module = importlib.import_module(f"rlpipe.cli.{name}")
    # A command with flags has parsed them when it enters `as_command`. The others check their settings inside it.
    entered = contextlib.nullcontext if name in ("eval", "collect") else mock.Mock(side_effect=Accepted)
    with (
        mock.patch.object(sys, "argv", [name, *(re.sub("^run=.*", f"run={STORED_RUN}", word) for word in words)]),
        mock.patch.object(module, "as_command", entered),
        mock.patch("signal.signal"),
        mock.patch("rlpipe.runs.evaluate.load_for_acting", side_effect=Accepted),
        mock.patch("rlpipe.runs.collect.load_for_acting", side_effect=Accepted),
        mock.patch("rlpipe.runs.demonstrations.make_env", side_effect=Accepted),
        mock.patch("rlpipe.runs.ogbench_data.new_output", side_effect=Accepted),
        pytest.raises(Accepted),
    ):
        module.main()


@pytest.mark.heavy
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_a_pages_commands_are_accepted(page, own_files):
    makefile = (ROOT / "Makefile").read_text()
    for program, *words in commands(page):
        if program == "make":
            for word in words:
                name, assigns, _ = word.partition("=")
                assert f"$({name})" in makefile if assigns else f"\n{name}:" in makefile, word
        elif program in ("python", ".venv/bin/python"):
            assert importlib.util.find_spec(words[1]) if words[0] == "-m" else (ROOT / words[0]).is_file()
        elif program != "rlpipe":
            assert program in ("source", "apt-get", "pip", "ulimit")
        elif not {"--help", "--version"} & set(words):
            # The stored run that stands in for the page's own has another algorithm.
            name, *words = (word for word in words if not word.startswith("algo._target_="))
            assert name in COMMANDS
            if name == "train":
                check_training(words)
            else:
                check_another_command(name, words)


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
