"""The public interface, the docs' code, and the CI configuration."""

import inspect
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

import rlpipe
from helpers import ROOT, fit, need
from recordings import frame, write_aloha
from rlpipe.tasks import demo

# Released programs rely on these. Add to them; never change or remove. A `?` marks an argument with a default.
PUBLIC = {
    "DataError": None,
    "RlpipeError": None,
    "Hook": "",
    "Policy": "profile actor",
    "Profile": "* observation_mean observation_std action_low? action_high? action_count? return_span? fps? "
    "vectors? cameras? observation_low? observation_high? action_mean? action_std? envs? info_ranges? "
    "best_return?",
    "Recording": "* source observations actions rewards? terminals? timeouts? next_observations? infos? metadata? "
    "terminal_resets? successes? episode_lengths? dones? steps?",
    "fit": "overrides * data? objective? hooks?",
    "load": "name_or_path batch_size? use_timeout_as_done? * all_rows? time_limit? windows? cameras? image_size? fps? "
    "policy? skip_damaged? sampler? transform? prefetch? pin_memory?",
    "load_policy": "run_folder checkpoint? * into? acting",
    "make_objective": "algo buffer changes",
    "buffers.D4RLExperienceReplay": "name_or_path batch_size? * split_trajs? from_env? terminate_on_end? "
    "use_timeout_as_done? all_rows? time_limit? sampler? transform? prefetch? pin_memory?",
    "objectives.Adam": "lr * betas? eps? weight_decay? schedule? warmup?",
    "objectives.Descend": "loss parameters optimizer? * every? clip?",
    "objectives.Objective": None,
    "objectives.Stage": None,
    "objectives.TorchRLLoss": "loss * policy optimizer tau? in_keys?",
    "objectives.Track": "source target tau * every?",
}


def arguments(function):
    if inspect.isclass(function):
        return arguments(function.__init__).partition(" ")[2] if "__init__" in vars(function) else ""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        words += ["*"] * (parameter.kind == parameter.KEYWORD_ONLY and "*" not in words)
        words.append(parameter.name + "?" * (parameter.default is not parameter.empty))
    return " ".join(words)


def test_the_public_names_and_arguments_are_pinned():
    modules = {"": rlpipe, "buffers.": rlpipe.buffers, "objectives.": rlpipe.objectives}
    exported = {prefix + name: getattr(module, name) for prefix, module in modules.items() for name in module.__all__}
    assert set(exported) == {*PUBLIC, "buffers", "objectives"}
    pinned = {name: signature for name, signature in PUBLIC.items() if signature is not None}
    assert {name: arguments(exported[name]) for name in pinned} == pinned


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_docs_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RLPIPE_HOME", str(tmp_path))
    monkeypatch.setattr(demo, "ROWS_BY_POLICY", [300] * 4)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)), names)
    assert names["batch"]["observation"].shape == (256, 17)


def test_the_robots_page_leads_from_recordings_to_a_control_loop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_aloha(tmp_path / "my_episodes")
    sent = []
    names = {"robot": SimpleNamespace(read=lambda: (np.zeros(4), {"top": frame(0)}), send=sent.append)}
    page = (ROOT / "docs/robots.md").read_text()
    look, act = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(look, names)
    fit(*re.findall(r"rlpipe.train (.*?) +# on a CPU", page)[0].split(), "train.steps=2")
    exec(act, names)
    assert (tmp_path / "top.png").exists()
    assert np.shape(sent) == (400, 4)


def test_the_circleci_config_is_valid_and_calls_targets_that_exist():
    need("check_jsonschema")
    path = ROOT / ".circleci/config.yml"
    check = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.circle-ci", path]
    result = subprocess.run(check, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    gpu_targets = yaml.safe_load(path.read_text())["workflows"]["checks"]["jobs"][-1]["gpu"]["matrix"]["parameters"]
    called = {*re.findall(r"make ([a-z][\w-]*)", path.read_text()), *gpu_targets["target"]}
    assert called <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
