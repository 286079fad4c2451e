"""The public interface, its page, and the CI configuration."""

import argparse
import importlib
import inspect
import re
import subprocess
import sys
from unittest import mock

import pytest
import yaml

import rlpipe
from helpers import ROOT, need
from rlpipe.config import compose
from rlpipe.runs import collect, demonstrations, evaluate, ogbench_data

# Released programs rely on these. Add to them; never change or remove. A `?` marks an argument with a default.
PUBLIC = {
    "DataError": None,
    "RlpipeError": None,
    "Hook": "",
    "Policy": "profile actor",
    "Profile": "* observation_mean observation_std action_low? action_high? action_count? return_span? fps? "
    "vectors? cameras? observation_low? observation_high? action_mean? action_std? envs? info_ranges? "
    "best_return? logged_actions? encoder? reward_scale? has_action_mask? coding? names? parts? instructions? "
    "optional_cameras? language_model? instruction_embeddings? recorded_actions? action_range? relative_to?",
    "Recording": "* source observations actions rewards? terminals? timeouts? next_observations? infos? metadata? "
    "terminal_resets? successes? episode_lengths? dones? steps?",
    "fit": "overrides * data? objective? hooks? env?",
    "load": "name_or_path batch_size? use_timeout_as_done? * all_rows? time_limit? windows? cameras? image_size? fps? "
    "policy? skip_damaged? timeout_at? cut_at? exclude_episodes? sampler? transform? prefetch? pin_memory? format? "
    "columns? weights? follow_links? frames?",
    "load_policy": "run_folder checkpoint? * into? objective? encoder? acting",
    "make_env": "task kwargs",
    "make_objective": "algo buffer changes",
    "buffers.D4RLExperienceReplay": "name_or_path batch_size? * split_trajs? from_env? terminate_on_end? "
    "use_timeout_as_done? all_rows? time_limit? sampler? transform? prefetch? pin_memory?",
    "objectives.Adam": "lr * betas? eps? weight_decay? schedule? warmup?",
    "objectives.Descend": "loss parameters optimizer? * every? clip? repeats?",
    "objectives.Goals": "* current? random? discount? steps? subgoal_steps?",
    "objectives.Objective": None,
    "objectives.ObservationEncoder": "profile",
    "objectives.Stage": None,
    "objectives.TorchRLLoss": "loss * policy optimizer tau? in_keys?",
    "objectives.Track": "source target tau * every? repeats?",
}
# What a subclass may override.
MEMBERS = {
    rlpipe.Hook: "every pure on_start(trainer) measure(trainer) on_metrics(trainer, metrics) after_updates(trainer) "
    "on_end(trainer) state_dict() load_state_dict(state) before_forward(stage, batch) after_forward(stage, losses) "
    "after_backward(stage, gradients) before_clip(stage, gradients) before_step(stage, gradients) "
    "after_step(stage, metrics)",
    rlpipe.objectives.Objective: "out_keys windows goals reads_images can_read_images reads_instructions stacks "
    "stages() load_pretrained() explore(inputs) epsilon(env_steps) tallies(batch)",
}
POLICY_METHODS = "act(observation, *, reward=None) reset() normalize(observation) preprocess(observation) "
POLICY_METHODS += "to_unit(action) from_unit(action) predict_action_chunk(observation, *, previous=None, delay=0)"
FLAGS = {
    "audit": "source --format --time-limit --cameras --policy --column --follow-links --action-bounds --json --html",
    "convert": "source --format --time-limit --cameras --policy --column --follow-links target --to --fps "
    "--skip-damaged --timeout-at --cut-at --exclude-episodes",
    "export": "folder file acting --checkpoint --config-dir",
    "ope": "runs --data --discount --json --html --checkpoint --pick-best --config-dir",
    "report": "folders --markdown --csv --latex --html",
    "serve": "folder acting --checkpoint --config-dir --host --port --api-key --rename --clip "
    "--max-request-mb --device",
}
# Those of `algo` are pinned by the stored runs.
SETTINGS = {
    "": "seed seeds device amp compile out resume init",
    "cuda.": "graph table tf32 cudnn_benchmark",
    "data.": "path format time_limit cameras image_size fps holdout policy skip_damaged timeout_at cut_at "
    "exclude_episodes window window_steps qlearning_dataset best_fraction best_discount columns reward_scale weights "
    "follow_links frames normalize",
    "env.": "id kwargs pad_observation one_hot instruction",
    "encoder.": "name kwargs shift cache language language_model",
    "augment.": "brightness contrast saturation hue rotation crop instruction",
    "action.": "low high count relative absolute",
    "train.": "steps batch_size clip schedule warmup ema",
    "online.": "steps ratio schedule warmup updates_per_step envs collect capacity max_steps",
    "replay.": "prioritized alpha beta final_beta",
    "eval.": "every episodes steps epsilon batch_size max_steps seed video reference_returns env env_kwargs agents"
    " policies mapping delay",
    "stop.": "metric at_least at_most",
    "log.": "every logger project",
    "checkpoint.": "every keep",
}
ACTING = "execute ensemble sampler sampling_steps plan samples iterations target_return realtime prior"
COLLECT = {
    collect.CollectSettings: "run out episodes checkpoint seed epsilon max_steps",
    demonstrations.DemonstrationSettings: "task out episodes seed cameras image_size",
    ogbench_data.OGBenchSettings: "task out episodes seed",
}

MODULES = {"": rlpipe, "buffers.": rlpipe.buffers, "objectives.": rlpipe.objectives}
EXPORTED = {prefix + name: getattr(module, name) for prefix, module in MODULES.items() for name in module.__all__}


def arguments(function):
    if inspect.isclass(function):
        return arguments(function.__init__).partition(" ")[2] if "__init__" in vars(function) else ""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        words += ["*"] * (parameter.kind == parameter.KEYWORD_ONLY and "*" not in words)
        words.append(parameter.name + "?" * (parameter.default is not parameter.empty))
    return " ".join(words)


def written(name, function):
    """Return a signature without its annotations and `self`."""
    if inspect.isclass(function):
        return written(name, vars(function).get("__init__", lambda: None))
    found = inspect.signature(function).parameters.values()
    parameters = [each.replace(annotation=each.empty) for each in found if each.name != "self"]
    return f"{name}{inspect.Signature(parameters)}".replace("<factory>", "{}")


def members(kind):
    own = {name: value for name, value in vars(kind).items() if not name.startswith("_") and name != "forward"}
    return [written(name, value) if callable(value) else name for name, value in own.items()]


def policy_methods():
    return [written(name, getattr(rlpipe.Policy, name)) for name in re.findall(r"(\w+)\(", POLICY_METHODS)]


def test_the_public_names_and_arguments_are_pinned():
    assert set(EXPORTED) == {*PUBLIC, "buffers", "objectives"}
    pinned = {name: signature for name, signature in PUBLIC.items() if signature is not None}
    assert {name: arguments(EXPORTED[name]) for name in pinned} == pinned
    assert {kind: " ".join(members(kind)) for kind in MEMBERS} == MEMBERS
    assert " ".join(policy_methods()) == POLICY_METHODS


@pytest.mark.parametrize("command", FLAGS)
def test_a_commands_flags_are_pinned(command):
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse,
        mock.patch.object(argparse.ArgumentParser, "parse_intermixed_args", parse),
        pytest.raises(SystemExit),
    ):
        importlib.import_module(f"rlpipe.{command}")._main()
    _help, *actions = parse.call_args.args[0]._actions
    assert [name for action in actions for name in action.option_strings or [action.dest]] == FLAGS[command].split()


def test_the_settings_are_pinned():
    values = yaml.safe_load((compose.CONFIG_FOLDER / "train.yaml").read_text())
    found = {
        f"{key}.{name}" if name else key
        for key in values.keys() - {"defaults", "hydra"}
        for name in (values[key] if isinstance(values[key], dict) else [""])
    }
    assert found == {section + name for section, names in SETTINGS.items() for name in names.split()}
    assert {module: " ".join(module.model_fields) for module in COLLECT} == COLLECT
    acting = {f"algo.{name}" for name in ACTING.split()}
    assert set(evaluate.ACTING_SETTINGS) == {"env.*", "device", "amp", "algo._target_", "encoder.name", *acting}


def test_the_api_page_has_every_name_default_and_flag():
    page = (ROOT / "docs/api.md").read_text()
    wanted = [*members(rlpipe.Hook), *members(rlpipe.objectives.Objective), *ACTING.split()]
    wanted += [*policy_methods(), "inputs", "action_shape", "fps"]
    for name, pin in PUBLIC.items():
        short = name.rpartition(".")[2]
        wanted.append(short if pin is None else written(short, EXPORTED[name]))
    assert [each for each in wanted if f"`{each}`" not in page] == []
    for command, words in FLAGS.items():
        (row,) = re.findall(rf"^\| \[`{command}`.*", page, re.MULTILINE)
        assert re.findall(r"--[\w-]+", row) == re.findall(r"--[\w-]+", words)


def test_the_circleci_config_is_valid_and_calls_targets_that_exist():
    need("check_jsonschema")
    path = ROOT / ".circleci/config.yml"
    check = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.circle-ci", path]
    result = subprocess.run(check, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    gpu_targets = yaml.safe_load(path.read_text())["workflows"]["checks"]["jobs"][-1]["gpu"]["matrix"]["parameters"]
    called = {*re.findall(r"make ([a-z][\w-]*)", path.read_text()), *gpu_targets["target"]}
    assert called <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


def test_the_gpu_tests_and_benchmark_import_nothing_that_a_bare_machine_lacks():
    files = [
        each for each in ROOT.glob("test/**/test_*.py") if re.search(r"def test\w+\([^)]*\bdevice\b", each.read_text())
    ]
    files += [ROOT / "test" / f"{name}.py" for name in ("conftest", "helpers", "recordings")]
    files += [ROOT / "benchmarks" / f"{name}.py" for name in ("gpu_speed", "made_data")]
    absent = r"(?m)^(import|from) (av|cv2|pandas|pyarrow|scipy|onnx\w*|psutil|minari|zarr)\b"
    assert [each.name for each in files if re.search(absent, each.read_text())] == []
