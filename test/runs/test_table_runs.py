"""Training on a table, and acting on its rows."""

import json
import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

import rlpipe
from helpers import ROOT, assert_identical, command, fit, learned, need, point_data
from rlpipe import schema
from rlpipe.analysis.audit.scan import audit
from rlpipe.analysis.audit.summary import as_text
from rlpipe.buffers.transforms import as_written
from rlpipe.policies.export import export

ROLES = ["observation=[region,age]", "action=offer", "reward=profit", "action_mask=allowed"]
COLUMNS = [f"data.columns.{role}" for role in ROLES]
BANDIT = ["algo=discrete_cql", "algo.lr=0.03", "data.holdout=0"]


def logs(count=300, unit=1):
    """Calls pay in the north and mail in the south. Where the age is missing, only waiting does."""
    rng = np.random.default_rng(0)
    region, offer = rng.choice(["north", "south"], count), rng.choice(["call", "mail", "wait"], count)
    age = np.where(rng.random(count) < 0.3, np.nan, rng.integers(20, 80, count))
    best = np.where(np.isnan(age), "wait", np.where(region == "north", "call", "mail"))
    columns = {"region": region, "age": age, "offer": offer, "profit": unit * (offer == best).astype(float)}
    return pa.table(columns | {"allowed": ["call|mail|wait"] * count, "units": rng.integers(5, size=count)})


def recorded(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    pyarrow.csv.write_csv(logs(), folder / "logs.csv")
    fit(*BANDIT, *COLUMNS, "train.steps=100", "train.batch_size=64", f"out={folder}/run", data=folder / "logs.csv")
    return folder / "run"


def test_a_policy_takes_rows_with_labels_and_gaps_and_returns_labels(run):
    policy = rlpipe.load_policy(run)
    assert policy.names == {
        "observation": ["region=north", "region=south", "age", "age is missing"],
        "action": ["offer"],
    }
    assert repr(policy.act({"region": "north", "age": 40, "other": object()})) == "'call'"
    assert policy.act({"Region": " south", "age": "40"}) == "mail"
    assert policy.act({"region": "\u00a0south", "age": "4000%"}) == "mail"
    assert [policy.act({"region": "south", "age": gap}) for gap in (None, np.nan, "", "NA")] == ["wait"] * 4
    many = {"region": ["north", "south", "south"], "age": [30, 70, None]}
    for batch in (many, pa.table(many), pa.table(many).to_pylist(), {k: np.array(v) for k, v in many.items()}):
        assert policy.act(batch).tolist() == ["call", "mail", "wait"]
    assert policy.act(np.array([0, 1, 40, 0])) == policy.act({"region": np.array("south"), "age": 40}) == "mail"


def test_an_unseen_label_is_no_label_and_gets_one_warning(run, caplog):
    policy = rlpipe.load_policy(run)
    assert {policy.act({"region": each, "age": 40}) for each in ("east", None)} == {policy.act([0, 0, 40, 0])}
    assert caplog.text.count("'region' is 'east', which it never was in the logs") == caplog.text.count("'region'") == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"region": "north"}, "lacks 'age'. Give None"),
        ({"region": "north", "age": "old"}, "'age' must be a number, but is 'old'"),
        ({"region": "north", "age": np.inf}, "'age' is infinite"),
        ({"region": "north", "age": [1, 2]}, "one row, or columns of one length"),
        ({"region": "north", "age": 1, "allowed": [False] * 3}, "allows no action"),
        ({"region": "north", "age": 1, "allowed": ["fax"]}, "must list the allowed labels"),
    ],
)
def test_a_faulty_row_is_refused(run, row, message):
    with pytest.raises(rlpipe.DataError, match=message):
        rlpipe.load_policy(run).act(row)


def test_a_policy_picks_only_allowed_actions(run):
    policy, row = rlpipe.load_policy(run), {"region": "north", "age": 40}
    for mask in ({"allowed": ["wait"]}, {"allowed": "wait|fax"}, {"action_mask": np.array([False, False, True])}):
        assert policy.act(row | mask) == "wait"
    assert policy.act(row | {"allowed": ["wait", "call"]}) == "call"


@pytest.mark.heavy
@pytest.mark.parametrize("suffix", [".pt2", pytest.param(".onnx", marks=pytest.mark.slow)])
def test_an_export_has_the_coding_and_takes_the_mask(run, tmp_path, suffix):
    need("onnxruntime")
    metadata, _ = export(rlpipe.load_policy(run), tmp_path / f"policy{suffix}")
    assert [each["name"] for each in metadata["inputs"]] == ["observation", "info.action_mask"]
    assert (metadata["coding"]["labels"], metadata["names"]["action"]) == (["call", "mail", "wait"], ["offer"])
    if suffix == ".pt2":
        files = {"metadata.json": ""}
        program = torch.export.load(tmp_path / "policy.pt2", extra_files=files).module()
        assert json.loads(files["metadata.json"])["coding"]["observation"][0]["labels"] == ["north", "south"]
        masks = torch.tensor([[True, True, True], [False, True, False]])
        assert program(torch.tensor([[1.0, 0, 40, 0]] * 2), masks).tolist() == [0, 1]


@pytest.mark.parametrize("algo", ["discrete_iql", "discrete_cql", "dqn", "iql", "td3_bc", "sac", "cql"])
def test_the_unit_of_the_rewards_changes_nothing(tmp_path, algo):
    roles = [*COLUMNS] if "discrete" in algo or algo == "dqn" else [COLUMNS[0], COLUMNS[2], "data.columns.action=units"]
    profits = np.random.default_rng(0).integers(-(10**7), 10**7, 60)
    tables = {unit: logs(60).set_column(3, "profit", [profits / unit]) for unit in (100, 1)}
    summaries = [
        fit(f"algo={algo}", *roles, "train.steps=3", f"out={tmp_path}/{unit}", data=tables[unit]) for unit in tables
    ]
    euros, cents = (rlpipe.load_policy(summary["out"]).state_dict() for summary in summaries)
    torch.testing.assert_close(euros, cents, rtol=0, atol=0)
    assert summaries[0]["validation"]["loss"] == pytest.approx(summaries[1]["validation"]["loss"], rel=1e-5)
    assert recorded(tmp_path / "1")["data"]["reward_scale"] == pytest.approx(1 / np.std(profits))


def test_a_return_span_counts_in_the_tables_own_unit(tmp_path):
    roles = [COLUMNS[0], COLUMNS[2], "data.columns.action=units", "algo=td3_bc", "algo.return_span=10", "train.steps=1"]
    losses = [fit(*roles, f"out={tmp_path}/{unit}", data=logs(60, unit))["validation"]["loss"] for unit in (1, 100)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@examples(max_examples=50)
@given(st.integers(-(10**7), 10**7), st.integers(0, 3))
def test_an_amount_is_recovered_from_float32(digits, places):
    amount = digits / 10**places
    assert as_written(torch.tensor(amount, dtype=torch.float32)).item() == pytest.approx(amount, rel=1e-14, abs=0)


def test_rows_that_equal_held_out_ones_are_trained_on(tmp_path):
    class Actions(rlpipe.Hook):
        def before_forward(self, stage, batch):
            self.share = batch[schema.ACTION].float().mean().item()

    table = {"x": [0] * 90 + list(range(1, 11)), "a": [0] * 90 + [1] * 10}
    roles = ["data.columns.observation=x", "data.columns.action=a", "algo=bc", "train.batch_size=512"]
    fit(*roles, "train.steps=1", f"out={tmp_path}/run", data=table, hooks=[hook := Actions()])
    assert hook.share == pytest.approx(0.1, abs=0.06)


def test_other_sources_scale_their_rewards_on_request_also_online(tmp_path):
    class Rewards(rlpipe.Hook):
        def __init__(self):
            self.seen = []

        def before_forward(self, stage, batch):
            self.seen.append(batch[schema.REWARD])

    online = ["env.id=Point-v0", "train.steps=0", "online.steps=8", "online.warmup=7", "online.ratio=0.5"]
    hooks, summaries = {scale: Rewards() for scale in ("null", "4", "auto")}, []
    for scale, hook in hooks.items():
        settings = [*online, f"data.reward_scale={scale}", "eval.episodes=0", f"out={tmp_path}/{scale}"]
        summaries.append(fit(*settings, data=point_data(), hooks=[hook]))
    assert hooks["4"].seen[0].equal(4 * hooks["null"].seen[0])
    scales = [recorded(tmp_path / scale)["data"]["reward_scale"] for scale in hooks]
    assert scales == [None, 4, pytest.approx(1 / np.std(point_data()["rewards"]))]


def test_the_audit_of_a_table_without_roles_keeps_the_command_on_one_line(run):
    text = as_text(audit(run.parent / "logs.csv"))
    (line,) = [line for line in text.splitlines() if "rlpipe train" in line]
    assert line.endswith("data.columns.action=offer data.columns.reward=profit")
    assert "with --column for each role" in text


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    settings = ["algo=discrete_cql", "train.schedule=constant", *COLUMNS]
    fit(*settings, "train.steps=4", f"out={tmp_path}/whole", data=logs(60))
    fit(*settings, "train.steps=2", f"out={tmp_path}/broken", data=logs(60))
    rlpipe.fit(f"resume={tmp_path}/broken", "train.steps=4", data=logs(60))
    assert_identical(learned(tmp_path / "whole"), learned(tmp_path / "broken"))


def test_init_keeps_the_coding_and_the_reward_scale(run, tmp_path):
    newer = logs(60, unit=3).filter(pa.compute.field("region") == "south").filter(pa.compute.field("offer") != "call")
    settings = [*BANDIT, "train.steps=1", f"init={run}"]
    fit(*settings, *COLUMNS, f"out={tmp_path}/run", data=newer)
    assert rlpipe.load_policy(tmp_path / "run").coding == rlpipe.load_policy(run).coding
    assert recorded(tmp_path / "run")["data"]["reward_scale"] == recorded(run)["data"]["reward_scale"]
    with pytest.raises(rlpipe.DataError, match="has the action 'fax', which the earlier run's policy lacks"):
        fit(*settings, *COLUMNS[:3], data=newer.set_column(2, "offer", [["fax"] * len(newer)]))
    with pytest.raises(rlpipe.DataError, match="was coded when it was loaded"):
        fit(*settings, data=rlpipe.load(newer, columns={"observation": ["region", "age"], "action": "offer"}))


@pytest.mark.parametrize(
    ("settings", "algo", "kind"),
    [
        ("action=offer reward=profit", "discrete_iql", str),
        ("action=units reward=profit", "discrete_iql", int),
        ("action=units reward=profit categorical=[]", "iql", float),
        ("action=[units,profit]", "bc", np.ndarray),
    ],
)
def test_a_table_chooses_its_algorithm(tmp_path, settings, algo, kind):
    roles = [COLUMNS[0], *(f"data.columns.{each}" for each in settings.split())]
    summary = rlpipe.fit(*roles, "train.steps=1", "algo.hidden=[4]", f"out={tmp_path}/run", data=logs(60))
    found = recorded(tmp_path / "run")
    assert (summary["algo"], found["algo"]["hidden"], found["data"]["holdout"]) == (algo, [4], 0.2)
    assert type(rlpipe.load_policy(tmp_path / "run").act({"region": "north", "age": None})) is kind


@pytest.mark.slow
@pytest.mark.end_to_end
def test_a_sweep_over_a_table_needs_no_task_and_skips_its_finished_runs(run, tmp_path):
    words = ["-m", f"data.path={run.parent}/logs.csv", *COLUMNS, "algo.hidden=[4]", "train.steps=2", f"out={tmp_path}"]
    first, second = (command("rlpipe.train", *words) for _ in range(2))
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert len(list(tmp_path.glob("custom/discrete_iql/*/seed-0/summary.json"))) == 1
    assert "which is finished" in second.stderr + second.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("name", "share"), [("stock", 0.2), ("offers", 0.15), ("heating", 0.3)])
def test_the_defaults_beat_mediocre_logs(tmp_path, monkeypatch, name, share):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "benchmarks")])
    from table_defaults import TASKS

    task = TASKS[name]()
    rlpipe.fit(f"data.path={task.write(tmp_path / 'logs.csv', 20_000)}", *task.overrides(), f"out={tmp_path}/run")
    assert task.value(rlpipe.load_policy(tmp_path / "run").act) > task.value() + share * abs(task.value())
