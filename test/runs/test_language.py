import json
import os

import gymnasium
import numpy as np
import pytest
import torch

import rlpipe
from helpers import ROOT, At, Crash, Point, assert_identical, crash, fit, learned, need, point_data
from rlpipe.buffers.augmentation import InstructionNoise
from rlpipe.buffers.device_storage import DeviceStorage
from rlpipe.buffers.instructions import with_instructions
from rlpipe.networks import text
from rlpipe.policies.export import export
from rlpipe.runs.evaluate import evaluate_run
from rlpipe.schema import INSTRUCTION, STATE, next_key

TASKS = {3: "go left", 7: "go right"}
STATE_AT = np.array([0, 1], np.float32)


def told(tasks=TASKS):
    """Only the instruction tells which way to push."""
    data = point_data()
    right = np.arange(len(data["actions"])) // 20 % 2 == 1
    return rlpipe.Recording(
        source="told",
        observations=data["observations"],
        actions=np.where(right, 1.5, -1.5).astype(np.float32)[:, None],
        rewards=data["rewards"],
        terminals=data["terminals"],
        timeouts=data["timeouts"],
        infos={"task_index": np.where(right, 7, 3)},
        metadata={"tasks": tasks},
    )


def trained(folder, *overrides, data=None, **options):
    fit(f"out={folder}", "data.holdout=0", *overrides, data=data or told(), **options)
    return rlpipe.load_policy(folder)


@pytest.mark.heavy
@pytest.mark.parametrize("algo", ["flow_small", "bc", "iql", "act_small", "diffusion_small"])
def test_a_policy_follows_its_instruction(tmp_path, word_counts, algo):
    faster = {"bc": ["algo.lr=0.01"], "iql": ["algo.actor_lr=0.01"]}.get(algo, ["algo.lr=0.01", "train.warmup=1"])
    asked = [] if algo == "flow_small" else ["encoder.language=true"]
    policy = trained(tmp_path / "run", f"algo={algo}", "train.steps=60", *faster, *asked)
    assert word_counts == ["go left", "go right"]  # each once
    for instruction, sign in (("go left", -1), ("go right", 1), ("please go right", 1)):
        policy.reset()
        assert sign * policy.act({"state": np.tile(STATE_AT, (16, 1)), "task": instruction}).mean() > 0.5
    assert word_counts[2:] == ["please go right"]


def test_instructions_are_read_by_default_only_by_flow_and_only_if_they_differ(tmp_path, word_counts):
    assert trained(tmp_path / "bc", "algo=bc", "train.steps=1").language is None
    same = told({3: "go", 7: "go"})
    assert trained(tmp_path / "flow", "algo=flow_small", "train.steps=1", data=same).language is None
    assert word_counts == []
    policy = trained(tmp_path / "one", "algo=bc", "train.steps=1", "encoder.language=true", data=same)
    assert policy.act(STATE_AT) == policy.act({"state": STATE_AT, "prompt": b"go"})


def test_it_acts_on_its_own_instructions_without_the_model_and_an_export_has_them(tmp_path, word_counts, monkeypatch):
    policy = trained(tmp_path / "run", "algo=bc", "encoder.language=true")
    expected = policy.act({"state": [STATE_AT] * 2, "task": ["go right", "go left"]})
    monkeypatch.undo()
    monkeypatch.setattr(text, "import_extra", lambda *_: (_ for _ in ()).throw(rlpipe.RlpipeError("it is missing")))
    policy = rlpipe.load_policy(tmp_path / "run")
    assert policy.act({"state": STATE_AT, "task": "go right"}) == pytest.approx(expected[0])
    with pytest.raises(
        rlpipe.RlpipeError, match=r"'jump' is none of the training instructions \('go left', 'go right'\)"
    ):
        policy.act({"state": STATE_AT, "task": "jump"})
    for bad, message in (({}, "lacks task"), ({"task": " "}, "from 1 to 10,000"), ({"task": 3}, r"shape \(24,\)")):
        with pytest.raises(rlpipe.DataError, match=message):
            policy.act({"state": STATE_AT} | bad)

    export(policy, tmp_path / "policy.pt2")
    program = torch.export.load(tmp_path / "policy.pt2", extra_files=(files := {"metadata.json": ""})).module()
    metadata = json.loads(files["metadata.json"])
    embeddings = dict(zip(metadata["instructions"], metadata["instruction_embeddings"], strict=True))
    action = program(torch.tensor(STATE_AT[None]), torch.tensor([embeddings["go left"]]))
    assert action.item() == pytest.approx(expected[1, 0], abs=1e-6)


class Told(Point):
    task_description = "go right"


def test_evaluation_takes_the_instruction_from_the_environment_or_the_settings(tmp_path, word_counts):
    options = ("algo=bc", "encoder.language=true", "algo.lr=0.01", "eval.video=false", "eval.episodes=2")
    with pytest.raises(rlpipe.RlpipeError, match=r"Point-v0 gives none\. Set env\.instruction"):
        trained(tmp_path / "never", *options, "env.id=Point-v0")
    assert not (tmp_path / "never").exists()
    trained(tmp_path / "run", *options, env=lambda: gymnasium.wrappers.TimeLimit(Told(), 20))
    own = json.loads((tmp_path / "run/summary.json").read_text())["eval"]["return_mean"]
    same, other = (
        evaluate_run({"run": tmp_path / "run", "env.id": "Point-v0", "env.instruction": each})["return_mean"]
        for each in ("go right", "go left")
    )
    assert same == pytest.approx(own) != other


def test_it_resumes_exactly_and_notices_other_texts(tmp_path, word_counts):
    options = ("algo=flow_small", "train.steps=6", "checkpoint.every=3", "data.holdout=0.1")
    trained(tmp_path / "whole", *options)
    with pytest.raises(Crash):
        trained(tmp_path / "broken", *options, hooks=[At(4, crash)])
    with pytest.raises(rlpipe.DataError, match="in its instructions"):
        rlpipe.fit(f"resume={tmp_path / 'broken'}", data=told({3: "go right", 7: "go left"}))
    rlpipe.fit(f"resume={tmp_path / 'broken'}", data=told())
    assert_identical(learned(tmp_path / "broken"), learned(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("overrides", "tasks", "message"),
    [
        (["algo=bc"], {}, "the data has no instructions"),
        (["algo=tdmpc_small"], TASKS, "TDMPC reads no instructions"),
        (["algo=iql", "env.id=Point-v0", "online.steps=5"], TASKS, "from recorded data alone"),
    ],
)
def test_instructions_are_never_ignored(tmp_path, word_counts, overrides, tasks, message):
    with pytest.raises(rlpipe.RlpipeError, match=message):
        trained(tmp_path / "run", "encoder.language=true", *overrides, data=told(tasks))


def test_rows_get_their_own_embeddings_on_any_device(device):
    table = with_instructions(rlpipe.load(told({7: "right"})).storage, ["right", ""], torch.eye(2))
    keys, rows = [INSTRUCTION, next_key(INSTRUCTION), STATE, next_key(STATE)], torch.tensor([0, 20, 38])
    found = table.gather(rows, keys)
    assert found[INSTRUCTION].tolist() == found[next_key(INSTRUCTION)].tolist() == [[0, 1], [1, 0], [1, 0]]
    assert found[next_key(STATE)].tolist() == point_data()["next_observations"][rows].tolist()
    copied = DeviceStorage(table, keys, torch.device(device)).gather(rows.to(device), keys)
    assert_identical({key: value.cpu() for key, value in copied.items()}, found)


def test_the_noise_follows_the_distance_between_near_instructions():
    noise = InstructionNoise(torch.tensor([[0.0, 0], [0, 0], [3, 4], [50, 0]]), 0.2)
    batch = noise(dict.fromkeys([INSTRUCTION, next_key(INSTRUCTION)], torch.zeros(5000, 2)), np.random.default_rng(0))
    assert batch[INSTRUCTION].std().item() == pytest.approx(1, abs=0.03)
    assert_identical(batch[INSTRUCTION], batch[next_key(INSTRUCTION)])


@pytest.mark.slow
def test_an_embedding_is_the_mean_of_its_own_tokens(tmp_path):
    need("transformers")
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "go", "left"]
    BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 6}
    (model := BertModel(BertConfig(vocab_size=7, intermediate_size=8, **sizes)).eval()).save_pretrained(tmp_path)
    mean = model(torch.tensor([[2, 5, 3]])).last_hidden_state[0].mean(0)
    torch.testing.assert_close(text.embed(str(tmp_path), ["Go", "go left left"])[0], mean / mean.norm())
    with pytest.raises(rlpipe.DataError, match="reads 6 tokens"):
        text.embed(str(tmp_path), ["go " * 5])
    with pytest.raises(rlpipe.RlpipeError, match="cannot be loaded"):
        text.embed(os.devnull, ["go"])


def test_a_stored_policy_keeps_its_instructions_and_its_relative_actions():
    policy = rlpipe.load_policy(folder := ROOT / "test/fixtures/instructions-format-1", "best")
    for task, expected in json.loads((folder / "expected.json").read_text()).items():
        assert policy.act({"state": [0.7], "task": task}).tolist() == pytest.approx(expected, abs=1e-4)
        policy.reset()
