"""Someone else's run folder: it imports nothing unasked, asks for no absurd sizes, and overwrites no file outside."""

import re
import shlex
import shutil
import sys
import zipfile

import pytest
import torch
import yaml

import rlpipe
from helpers import ROOT, SMALL, command, point_data, summary, write
from rlpipe.analysis.report.cells import find_cells
from rlpipe.config.compose import CONFIG_FOLDER, compose, parse
from rlpipe.config.trust import require_consent
from rlpipe.objectives.bc import BC
from rlpipe.runs.collect import record
from rlpipe.runs.evaluate import evaluate_run
from rlpipe.runs.folder import RunFolder
from rlpipe.tasks import TASKS
from rlpipe.training.checkpoints import Checkpoints

STORED = ROOT / "test/fixtures/run-format-1"
STRANGER = """
import gymnasium
from gymnasium.envs.classic_control import PendulumEnv
from rlpipe.envs.make import EnvSpec
from rlpipe.envs.parallel import Copies
from rlpipe.objectives.bc import BC

class Theirs(BC):
    pass

def pair(**_):
    return Copies(EnvSpec("Pendulum-v1"), 2)

gymnasium.register("Theirs-v0", lambda **_: PendulumEnv(), max_episode_steps=5)
"""


def edit(folder, changes):
    values = yaml.safe_load((folder / "config.yaml").read_text())
    for key, value in changes.items():
        section, _, name = key.rpartition(".")
        (values[section] if section else values)[name] = value
    (folder / "config.yaml").write_text(yaml.safe_dump(values))


@pytest.fixture
def folder(tmp_path):
    folder = shutil.copytree(STORED / "bc", tmp_path / "group/seed-0")
    edit(folder, {"data.path": str(STORED / "data.hdf5")})
    return folder


@pytest.fixture
def stranger(tmp_path, monkeypatch):
    """A module that could be imported."""
    (tmp_path / "stranger.py").write_text(STRANGER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("gymnasium.envs.registration.registry", dict(sys.modules["gymnasium"].registry))
    yield
    sys.modules.pop("stranger", None)


def resume(folder, *more):
    return rlpipe.fit(f"resume={folder}", *more)


def resume_group(folder, *more):
    return resume(folder.parent, *more)


def evaluate(folder, *more):
    return evaluate_run({"run": str(folder)} | parse(more))


def collect(folder, *more):
    return record({"run": str(folder), "out": str(folder / "rows.hdf5"), "episodes": 1} | parse(more))


FOREIGN = {"algo._target_": "stranger.Theirs", "env.id": "stranger:Theirs-v0", "eval.env": "stranger:pair"}


@pytest.mark.parametrize(
    ("way_in", "asked"), [(resume, FOREIGN), (resume_group, FOREIGN), (evaluate, [*FOREIGN][1:]), (collect, ["env.id"])]
)
def test_nothing_is_imported_until_the_command_repeats_it(folder, stranger, way_in, asked):
    edit(folder, FOREIGN)
    words = [f"{key}={FOREIGN[key]}" for key in asked]
    for given in range(len(words)):
        with pytest.raises(rlpipe.RlpipeError, match=re.escape(f"trust it, add {' '.join(words[given:])}") + "$"):
            way_in(folder, *words[:given])
    assert "stranger" not in sys.modules
    way_in(folder, *words)
    assert "stranger" in sys.modules


@pytest.mark.parametrize(
    "changes",
    [
        {"env.id": ["Pendulum-v1", "stranger:Theirs-v0"]},
        {"env.kwargs": {"config": {"a": {"b": "stranger.Theirs"}, "speeds": [1, 2.5, None, "1.5"]}}},
        {"env.kwargs": {"xml_file": 'stranger.it\'s $(a) "b".xml', "g": 9.81}},
        {"env.kwargs": {"kind": "stranger./Theirs"}},
        {"eval.env_kwargs": {"kinds": ["stranger:pair"]}},
    ],
)
def test_the_refusal_can_be_pasted_into_a_shell(folder, stranger, changes):
    edit(folder, {"env.id": "stranger:Theirs-v0"} | changes)
    with pytest.raises(rlpipe.RlpipeError, match="If you trust it") as refusal:
        resume(folder)
    assert "stranger" not in sys.modules
    words = shlex.split(str(refusal.value).partition(", add ")[2])
    assert len(words) == len({"env.id", *changes})
    assert resume(folder, *words)["steps"] == 4  # it would refuse any value but the recorded one


def test_arguments_that_name_no_module_or_are_the_callers_need_no_consent():
    presets = yaml.safe_load((CONFIG_FOLDER / "presets.yaml").read_text())["*"]
    for task in {name for name, task in TASKS.items() if name in presets or (task.env and task.env.kwargs)}:
        require_consent(compose([f"task={task}"]), {}, ("algo", "env", "eval"))
    paths = "+env.kwargs={file:ant.xml,a:/models/ant.xml,b:./ant.xml,c:models/v1.2/ant.xml,d:[4x4,0.5,null]}"
    require_consent(compose([paths]), {}, ("env",))
    typed = ["+env.kwargs={kind:json.Kind}"]
    require_consent(compose(typed), parse(typed), ("env",))


def test_what_needs_only_weights_or_scores_imports_nothing(folder, stranger, tmp_path):
    edit(folder, FOREIGN)
    rlpipe.load_policy(folder)
    assert len(find_cells([folder])) == 1
    own = (*SMALL, "algo=bc", "algo.hidden=[2]", f"data.path={STORED / 'data.hdf5'}", f"out={tmp_path / 'own'}")
    rivals = ("eval.env=Pendulum-v1", "eval.agents=2", f"+eval.policies.old={folder}", "eval.mapping.others=old")
    rlpipe.fit(*own, f"init={folder}", *rivals, "eval.episodes=1", "eval.max_steps=2", "eval.video=false")
    assert "stranger" not in sys.modules


@pytest.mark.slow
@pytest.mark.end_to_end
def test_a_sweep_resumes_its_own_classes_and_no_others(tmp_path):
    data = write(tmp_path / "point.hdf5", point_data())
    sweep = ("rlpipe.train", "-m", *SMALL, "algo=bc", "algo.hidden=[2]", f"data.path={data}", "eval.episodes=0")
    sweep += ("data.holdout=0", "algo._target_=experiments.test_trust.Mine", "+env.kwargs.file=json.xml")
    assert command(*sweep, cwd=tmp_path).returncode == 0
    (folder,) = tmp_path.glob("runs/custom/bc/*/seed-0")
    (folder / "summary.json").unlink()
    assert "Resuming from step 20" in command(*sweep, cwd=tmp_path).stderr
    edit(folder, {"env.id": "stranger:Theirs-v0"})
    assert "If you trust it, add env.id=stranger:Theirs-v0" in command(*sweep, cwd=tmp_path).stderr


class Mine(BC):
    pass


def test_a_config_is_plain_text_and_does_not_say_where_to_write(folder, tmp_path):
    outside = str(tmp_path / "outside")
    edit(folder, {"task": "../${oc.env:HOME}", "out": outside, "resume": outside, "seeds": [1, 2]})
    assert resume(folder, "train.steps=5")["out"] == str(folder)
    assert summary(folder)["task"] == "../${oc.env:HOME}"
    assert [*tmp_path.iterdir(), *folder.parent.iterdir()] == [folder.parent, folder]


def test_a_link_leads_to_no_file_being_overwritten(folder, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (precious := outside / "precious").write_text("mine")
    (folder / "metrics.jsonl").unlink()
    for name in ("metrics.jsonl", "eval.json", ".config.yaml.part", "checkpoints/.best.pt.part", ".eval.json.part"):
        (folder / name).symlink_to(precious)
    (folder / ".lock").symlink_to(precious)
    with pytest.raises(rlpipe.RlpipeError, match="cannot write the folder"):
        resume(folder)
    (folder / ".lock").unlink()
    resume(folder, "train.steps=6")
    evaluate(folder)
    assert {path: path.read_text() for path in outside.iterdir()} == {precious: "mine"}


def test_checkpoints_may_lie_on_another_disk(folder, tmp_path):
    (folder / "checkpoints").symlink_to((folder / "checkpoints").rename(tmp_path / "large"))
    resume(folder, "train.steps=6")
    assert (tmp_path / "large/step-000000006.pt").exists()


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB, "uses an alias"),
        ("a: " + "[" * 1000, "nested more than 20 levels"),
        ("#" * 2**22, "at most 4,194,304 bytes"),
        ("a: 1" + ":1" * 5000, "of up to 10,000 characters"),
        ("a: !!python/object/apply:stranger.pair []", "cannot be read"),
        ("a: 2026-13-45", "cannot be read"),
    ],
    ids=["aliases", "depth", "size", "length", "tag", "date"],
)
def test_a_config_past_its_limits_is_refused(folder, stranger, caplog, text, message):
    with (folder / "config.yaml").open("a") as file:
        file.write(text)
    for way_in in (resume, evaluate, collect):
        with pytest.raises(rlpipe.RlpipeError, match=message):
            way_in(folder)
    with pytest.raises(rlpipe.RlpipeError, match="found no run"):
        find_cells([folder])
    assert (message in caplog.text, "stranger" in sys.modules) == (True, False)


@pytest.mark.heavy
def test_a_long_list_of_files_opens_and_an_endless_one_does_not(folder):
    edit(folder, {"data.path": [f"/{'long/' * 30}{number}.hdf5" for number in range(3000)]})
    assert len(RunFolder(folder).recorded().data.sources) == 3000
    (folder / "config.yaml").write_text("- 1\n" * 10**6)
    with pytest.raises(rlpipe.RlpipeError, match="may have 50,000 values"):
        resume(folder)


@pytest.mark.parametrize(
    ("algo", "key", "value", "message"),
    [
        ("bc", "algo.hidden", [10**5] * 2, "more than 2,000,000,000 values"),
        ("bc", "algo.hidden", [10**30], "more than 2,000,000,000 values"),
        ("dt", "algo.layers", 10**9, "or 5,000 tensors"),
        ("dt", "algo.context", 10**30, "windows of more than 100,000 steps"),
        ("cql", "algo.action_samples", 10**11, "action_samples=100000000000: input should be less than"),
        ("diffusion_small", "algo.noise_steps", "100000000000", "less than or equal to 1000000"),
        ("bc", "train.batch_size", 10**12, "less than or equal to 1000000"),
        ("bc", "eval.episodes", 10**12, "less than or equal to 1000000"),
        ("bc", "online.envs", 10**6, "less than or equal to 10000"),
    ],
)
def test_absurd_sizes_in_a_config_are_refused(tmp_path, algo, key, value, message):
    folder = shutil.copytree(STORED / algo, tmp_path / "run")
    edit(folder, {"data.path": str(STORED / "data.hdf5"), key: value})
    with pytest.raises(rlpipe.RlpipeError, match=message):
        resume(folder)


def nested(levels):
    return [inner := nested(levels - 1), inner] if levels else []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda described: described["settings"].update(hidden=[10**5] * 2), "would take more than"),
        (lambda described: described.update(inputs={"observation": (10**6,) * 5}), "would take more than"),
        (lambda described: described["settings"].update(hidden=[10**12]), "sizes of up to 1,000,000"),
        (lambda described: described.update(fps=nested(100)), "may have 10,000 parts"),
        (lambda described: described["settings"].update(hidden=[3]), "no policy that fits its weights"),
        (lambda described: described.pop("inputs"), "no policy that fits its weights"),
        (lambda described: described.update(actor="stranger.Theirs"), "has no actor named"),
    ],
)
def test_a_description_that_its_weights_do_not_bear_out_is_refused(folder, change, message):
    checkpoint = torch.load(path := Checkpoints(folder).best)
    change(checkpoint["policy"]["description"])
    checkpoint["policy"]["weights"]["hollow"] = torch.zeros(1).expand(10**12)
    torch.save(checkpoint, path)
    with pytest.raises(rlpipe.RlpipeError, match=message):
        rlpipe.load_policy(folder, "best")


def test_a_checkpoint_is_not_unpacked_beyond_its_size(folder):
    with zipfile.ZipFile(Checkpoints(folder).best, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("best/data/99", bytes(10**6))
    with pytest.raises(rlpipe.RlpipeError, match="declares more bytes than it has"):
        rlpipe.load_policy(folder, "best")
