import base64
import json
import os
import pickle
import zipfile

import lz4.frame
import msgpack
import msgpack_numpy
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rlpipe
from helpers import column, fit, where
from rlpipe.buffers.table_layout import build_table
from rlpipe.data.sources import LoadOptions, Sources

CORE = ("observation", "action", "episode", "step", "next")


def steps(episode, count, end="terminateds", **more):
    """Episode n sees 100 n, 100 n + 1, and so on."""
    return [
        {
            "eps_id": episode,
            "obs": [100.0 * episode + t, 0.5],
            "new_obs": [100.0 * episode + t + 1, 0.5],
            "actions": t % 2,
            "rewards": t + 1.0,
            **{flag: flag == end and t == count - 1 for flag in ("terminateds", "truncateds")},
            **more,
        }
        for t in range(count)
    ]


STEPS = steps(7, 3) + steps(2, 4, "truncateds") + steps(5, 2, None)


def pack(value):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value))).decode()


def batch(rows, packed=()):
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return {"type": "SampleBatch"} | columns | {name: pack(np.array(columns[name])) for name in packed}


def lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join((each if isinstance(each, str) else json.dumps(each)) + "\n" for each in records))
    return path


def table(path, records, schema=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(records, schema), path)
    return path


def chunk(rows, start, stop, lookback=1):
    """An episode's state, as the env runner packs it."""
    lookback = min(lookback, start)

    def sequence(values):
        return {"data": values, "lookback": lookback, "finalized": False, "space": None}

    shown = rows[start - lookback : stop]
    state = {
        "id_": f"id{rows[0]['eps_id']}",
        "agent_id": None,
        "module_id": None,
        "observations": sequence([np.float32(each) for each in (*(row["obs"] for row in shown), shown[-1]["new_obs"])]),
        "actions": sequence([np.int32(row["actions"]) for row in shown]),
        "rewards": sequence([np.float64(row["rewards"]) for row in shown]),
        "infos": sequence([{"any": np.array([None])}] * (len(shown) + 1)),
        "extra_model_outputs": {"action_logp": sequence([np.float32(-1)] * len(shown))},
        "is_terminated": shown[-1]["terminateds"],
        "is_truncated": shown[-1]["truncateds"],
        "t_started": start,
        "t": stop,
    }
    return {"item": msgpack.packb(state, default=msgpack_numpy.encode)}


def cells(rows):
    return [
        row
        | {"eps_id": f"id{row['eps_id']}", "agent_id": None, "module_id": None}
        | {name: pack(np.float32(row[name])) for name in ("obs", "new_obs")}
        for row in rows
    ]


def json_writer(folder):
    mixed = [STEPS[number] for number in (0, 3, 1, 4, 2, 5, 6, 7, 8)]
    lines(folder / "output-2025-01-01_00-00-00_worker-0_2.json", [batch(mixed[:3], ["obs", "new_obs"]), ""])
    lines(folder / "output-2025-01-01_00-00-00_worker-0_10.json", [batch(mixed[3:], ["obs", "actions"])])
    (folder / "params.json").write_text('{"lr": 1}')


def zipped(folder):
    json_writer(folder.parent / "plain")
    with zipfile.ZipFile(folder, "w") as archive:
        for file in (folder.parent / "plain").iterdir():
            archive.write(file, f"logs/{file.name}")
        archive.writestr("__MACOSX/logs/._output-1.json", b"\0")


def env_runner(folder, repeating=False):
    for number, rows in enumerate((slice(4), slice(0 if repeating else 4, 9)), start=1):
        table(folder / f"cartpole/run-000001-{number:05d}/1_000000_000000.parquet", cells(STEPS[rows][:2]))
        table(folder / f"cartpole/run-000001-{number:05d}/1_000001_000000.parquet", cells(STEPS[rows][2:]))


def tensors(folder):
    noted = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": "[2]"}
    plain = pa.Table.from_pylist(STEPS).schema
    fields = [
        pa.field(each.name, pa.large_list(pa.float32()), metadata=noted) if "obs" in each.name else each
        for each in plain
    ]
    table(folder / "0.parquet", STEPS, pa.schema(fields))


WRITERS = {
    "JsonWriter": json_writer,
    "zip": zipped,
    "DatasetWriter": lambda folder: table(folder / "0.parquet", [batch(STEPS[:5], ["obs"]), batch(STEPS[5:], ["obs"])]),
    "steps as JSON": lambda folder: lines(folder / "1_000000_000000.json", STEPS),
    "saved on Windows": lambda path: path.write_bytes(
        b"\xef\xbb\xbf" + "\r\n\r\n".join(map(json.dumps, STEPS)).encode()
    ),
    "packed cells": env_runner,
    "repeating folders": lambda folder: env_runner(folder, repeating=True),
    "tensor columns": tensors,
    "episode chunks": lambda folder: table(
        folder / "0.parquet",
        [chunk(STEPS[:3], 0, 3), chunk(STEPS[3:7], 2, 4), chunk(STEPS[7:], 0, 2), chunk(STEPS[3:7], 0, 2)],
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_every_writers_files_give_the_same_episodes(tmp_path, writer):
    WRITERS[writer](tmp_path / "logs")
    rows = rlpipe.load(tmp_path / "logs")[:]
    assert rows["observation"][:, 0].tolist() == [700, 701, 702, 200, 201, 202, 203, 500, 501]
    assert (rows["next", "observation"] - rows["observation"] == torch.tensor([1, 0])).all()
    assert column(rows, "action") == [0, 1, 0, 0, 1, 0, 1, 0, 1]
    assert column(rows, "next", "reward") == [1, 2, 3, 1, 2, 3, 4, 1, 2]
    assert (where(rows, "terminal"), where(rows, "timeout")) == ([2], [6, 8])


@pytest.mark.parametrize(
    ("name", "rows", "terminals", "timeouts", "mean"),
    [
        ("cartpole/large.json", 4137, 1, 20, 197),
        ("cartpole/small.json", 102, 3, 0, 34),
        ("cartpole/cartpole-v1.jsonl", 102, 3, 0, 34),
        ("pendulum/large.json", 6000, 0, 30, -209.7),
        ("pendulum/pendulum_expert_sac_50eps.zip", 10000, 0, 50, -174.7),
    ],
)
def test_the_real_logs(real, name, rows, terminals, timeouts, mean):
    found = rlpipe.load(real(f"rllib/{name}"))[:]
    assert (len(found), len(where(found, "terminal")), len(where(found, "timeout"))) == (rows, terminals, timeouts)
    assert found["next", "reward"].sum().item() / (terminals + timeouts) == pytest.approx(mean, abs=0.05)
    assert found["next", "known"].all()


@pytest.mark.parametrize("name", ["cartpole-v1_large", "cartpole-v1_large.jsonl"])
def test_the_three_real_cartpole_forms_agree(real, name):
    first, other = (rlpipe.load(real(f"rllib/cartpole/{each}"))[:].select(*CORE) for each in ("large.json", name))
    torch.testing.assert_close(other.to_dict(), first.to_dict(), rtol=1e-6, atol=1e-9)  # one has ten decimals


@pytest.mark.parametrize("as_table", [False, True])
def test_agents_and_policies_are_kept_apart(tmp_path, as_table):
    def agent(episode, index):
        return [row | {"eps_id": 1} for row in steps(episode, 2, agent_index=index)]

    shared = [row for pair in zip(agent(1, 0), agent(2, 1), strict=True) for row in pair]
    records = [
        {"type": "MultiAgentBatch", "count": 2, "policy_batches": {"red": batch(shared[:2], ["obs"])}},
        {
            "type": "MultiAgentBatch",
            "count": 2,
            "policy_batches": {"red": batch(shared[2:], ["obs"]), "blue": batch(agent(3, 2))},
        },
    ]
    path = table(tmp_path / "0.parquet", records) if as_table else lines(tmp_path / "log.json", records)
    buffer = rlpipe.load(path)
    assert buffer[:]["observation"][:, 0].tolist() == [100, 101, 200, 201, 300, 301]
    assert (column(buffer[:], "episode"), column(buffer[:], "info", "agent_index")) == ([0, 0, 1, 1, 2, 2],) * 2
    assert [buffer.metadata["policies"][each] for each in column(buffer[::2], "info", "policy")] == [
        "red",
        "red",
        "blue",
    ]
    assert len(rlpipe.load(path, policy="blue")) == 2
    with pytest.raises(rlpipe.DataError, match=r"no policy 'green'. It has: blue, red"):
        rlpipe.load(path, policy="green")


def test_policies_with_other_spaces_must_be_chosen(tmp_path):
    policies = {"red": batch(steps(1, 2)), "blue": batch(steps(2, 1, obs=[1.0], new_obs=[2.0]))}
    path = lines(tmp_path / "log.json", [{"type": "MultiAgentBatch", "policy_batches": policies}])
    with pytest.raises(rlpipe.DataError, match=r"'red' and 'blue' have other spaces.*Choose one as policy"):
        rlpipe.load(path, skip_damaged=True)
    assert rlpipe.load(path, policy="blue")[:]["observation"].tolist() == [[1]]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("payload-ran",)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (json.dumps(batch(steps(1, 2)))[:-9], "cannot be read"),
        ("[1, 2]", "holds a list"),
        (batch(steps(1, 2)) | {"rewards": [1.0]}, "'rewards' has 1 rows and 'obs' has 2"),
        (batch(steps(1, 2)) | {"obs": [[1, 2], [3]]}, "the rows of 'obs' differ in shape"),
        (batch(steps(1, 2)) | {"obs": [[1], [3]]}, r"'obs' has rows of shape \(1,\), but has rows of shape \(2,\)"),
        (batch(steps(1, 2, rewards=float("nan"))), "'rewards' has NaN"),
        (batch(steps(1, 2)) | {"obs": pack(np.zeros((2, 2)))[:-12]}, "cannot be read"),
        (batch(steps(1, 2)) | {"obs": pack(Payload())}, "refused to load posix.mkdir"),
        ({"type": "SampleBatch", "obs": [[1, 2]]}, "missing key 'actions'"),
        (steps(1, 1, rewards="one")[0], "'rewards' must hold numbers"),
        (steps(1, 1, new_obs=None)[0], "'new_obs' is missing"),
    ],
)
def test_a_damaged_line_is_named_or_skipped(tmp_path, monkeypatch, caplog, line, message):
    monkeypatch.chdir(tmp_path)
    path = lines(tmp_path / "log.json", [*STEPS[:3], line, *STEPS[3:]])
    with pytest.raises(rlpipe.DataError, match=f"log.json, line 4.*{message}"):
        rlpipe.load(path)
    buffer = rlpipe.load(path, skip_damaged=True)
    assert (len(buffer), len(buffer.metadata["skipped"])) == (9, 1)
    assert "line 4" in caplog.text
    assert not (tmp_path / "payload-ran").exists()


def test_ids_with_a_decimal_point_are_kept(tmp_path):
    path = lines(tmp_path / "log.json", [row | {"eps_id": float(row["eps_id"])} for row in STEPS])
    assert column(rlpipe.load(path)[:], "info", "eps_id") == [7, 7, 7, 2, 2, 2, 2, 5, 5]


def test_a_lost_line_cuts_its_episode_and_the_time_limit_still_shows(tmp_path):
    rows = [
        {name: row[name] for name in row if "ateds" not in name} | {"t": t, "dones": t == 4}
        for t, row in enumerate(steps(1, 5))
    ]
    found = rlpipe.load(lines(tmp_path / "log.json", [*rows[:2], "{", *rows[3:]]), skip_damaged=True, time_limit=5)[:]
    assert (column(found, "episode"), where(found, "timeout"), where(found, "terminal")) == ([0, 0, 1, 1], [1, 3], [])


def test_a_missing_column_is_named_if_the_algorithm_needs_it(tmp_path):
    path = lines(
        tmp_path / "log.json", [{name: row[name] for name in row.keys() - {"new_obs", "rewards"}} for row in STEPS]
    )
    assert where(rlpipe.load(path)[:], "known") == [0, 1, 3, 4, 5, 7]
    with pytest.raises(rlpipe.DataError, match=r"needs \('next', 'reward'\)"):
        fit(f"data.path={path}", "algo=dqn", f"out={tmp_path / 'run'}")


@settings(max_examples=25)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=5), st.integers(1, 6), st.randoms(use_true_random=False))
def test_interleaved_episodes_come_whole_from_all_files_and_from_each_part(tmp_path_factory, lengths, per_file, random):
    episodes = [steps(number, length, random.choice([None, "terminateds"])) for number, length in enumerate(lengths)]
    turns = [number for number, length in enumerate(lengths) for _ in range(length)]
    random.shuffle(turns)
    sources = list(map(iter, episodes))
    rows, folder = [next(sources[number]) for number in turns], tmp_path_factory.mktemp("logs")
    for start in range(0, len(rows), per_file):
        lines(folder / f"output-{start}.json", [batch(rows[start : start + per_file])])
    expected = [row["obs"][0] for number in dict.fromkeys(turns) for row in episodes[number]]
    logs = Sources(folder, LoadOptions())
    assert build_table(logs.episodes(), logs.options)[:]["observation"][:, 0].tolist() == expected
    parts = [build_table(logs.episodes_of([part]), logs.options) for part in logs.parts()]
    assert [value for part in parts for value in part[:]["observation"][:, 0].tolist()] == expected
    assert sum(part.episodes for part in parts) == len(lengths)


def test_other_tables_are_not_claimed_and_their_columns_are_listed(tmp_path):
    pq.write_table(pa.table({"obs": [0.5], "action": [1], "item": ["tea"]}), tmp_path / "0.parquet")
    for source in (tmp_path, tmp_path / "0.parquet"):
        with pytest.raises(rlpipe.DataError, match="is a table with the columns obs, action, item"):
            rlpipe.load(source)


def with_actions(*actions):
    """One episode of two steps for each pair of actions."""
    return [batch(steps(number, 2)) | {"actions": pair} for number, pair in enumerate(actions)]


@pytest.mark.parametrize(
    ("written", "expected", "said"),
    [
        ([[0.0, 1.0], [2.0, 0.0]], [0, 1, 2, 0], "read as discrete"),
        ([[0, 1], [2.0, 0.0]], [0, 1, 2, 0], ""),
        ([[0.0, 1.0], [2, 0]], [0, 1, 2, 0], ""),
        ([[[0.0], [1.0]], [[2], [0]]], [0, 1, 2, 0], ""),
        ([[0.0, 1.0], [2, 0], [0.5, 1.0]], [[0], [1], [2], [0], [0.5], [1]], ""),
        ([[[0.0], [1.0]], [[2.0], [0.0]]], [[0], [1], [2], [0]], ""),
        ([[-1.0, 1.0], [0.0, 0.0]], [[-1], [1], [0], [0]], "read as continuous"),
    ],
)
def test_whole_actions_have_one_type_in_the_whole_log_and_in_each_part(tmp_path, caplog, written, expected, said):
    for number, record in enumerate(with_actions(*written)):
        lines(tmp_path / f"{number}.json", [record])
    assert rlpipe.load(tmp_path)[:]["action"].tolist() == expected
    assert said in caplog.text
    sources = Sources(tmp_path, LoadOptions())
    assert [
        row for part in sources.parts() for row in sources.episodes_of([part]).columns["action"].tolist()
    ] == expected


def test_a_fraction_among_discrete_actions_is_named(tmp_path):
    with pytest.raises(rlpipe.DataError, match=r"line 2.* are floats, which are continuous, but .*line 1.* discrete"):
        rlpipe.load(lines(tmp_path / "log.json", with_actions([0, 1], [0.5, 1.0])))


@pytest.mark.parametrize("key", ["value", "item"])
def test_records_wrapped_in_one_more_key(tmp_path, key):
    expected = rlpipe.load(lines(tmp_path / "plain.json", STEPS))[:].select(*CORE)
    for source in (
        lines(tmp_path / "batch/log.json", [{key: batch(STEPS, ["obs"])}]).parent,
        lines(tmp_path / "text/log.json", [{key: json.dumps(batch(STEPS))}]).parent,
        lines(tmp_path / "steps.json", [{key: step} for step in STEPS]),
        table(tmp_path / "batch.parquet", [{key: batch(STEPS)}]),
    ):
        assert (rlpipe.load(source)[:].select(*CORE) == expected).all()
