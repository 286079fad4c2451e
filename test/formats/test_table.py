"""The reader of tables, against rows that are worked out by hand."""

import bz2
import csv
import gzip
import json
import logging
import random
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather

import rlpipe
from helpers import need
from rlpipe.coding import Coding
from rlpipe.data.sources import LoadOptions, Sources

COLUMNS = {
    "shop": ["b", "a", "a", "b", "a"],
    "day": ["2024-02-01", "2024-02-01", "2024-01-31", "2024-01-31", "2024-02-02"],
    "region": ["south", "north", "north", None, "north"],
    "stock": [1500.5, None, 4.5, 2.0, -7.0],
    "offer": ["none", "call", "email", "call", "none"],
    "cost": [1.25, 2.0, 3.0, 4.0, 5.0],
    "closed": [True, False, False, False, False],
}
ROLES = {"observation": ["region", "stock"], "action": "offer", "cost": "cost"}
ROLES |= {"episode": "shop", "order": "day", "terminal": "closed"}
EXPECTED = {
    "observation": [[1, 0, 0, 4.5, 0], [1, 0, 0, 375, 1], [1, 0, 0, -7, 0], [0, 0, 1, 2, 0], [0, 1, 0, 1500.5, 0]],
    "action": [1, 0, 2, 0, 2],
    "episode": [0, 0, 0, 1, 1],
    "reward": [-3, -2, -5, -4, -1.25],
    "terminal": [0, 0, 0, 0, 1],
    "timeout": [0, 0, 1, 0, 0],
}
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
CSV = """shop,day,region,stock,offer,cost,closed
b,2024-02-01,south,1500.5,none,1.25,true
a,2024-02-01,north,,call,2,false
a,2024-01-31,north,4.5,email,3,false
b,2024-01-31,,2,call,4,false
a,2024-02-02,north,-7,none,5,false
"""
GERMAN = CSV.replace(",", ";").replace(".", ",")


def rows(source, columns=ROLES, **options):
    found = rlpipe.load(source, columns=columns, **options)[:]
    outcomes = {name: found["next", name][:, 0].tolist() for name in ("reward", "terminal", "timeout")}
    return {name: found[name].tolist() for name in ("observation", "action", "episode")} | outcomes


@pytest.fixture
def saved(tmp_path):
    def save(text, name="logs.csv"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return save


def simple(**columns):
    """Return a table of one-step decisions with its roles. The named columns are added, or replace its own."""
    count = len(next(iter(columns.values())))
    return {"x": [0.5] * count, "a": ["go"] * count, "r": [1] * count} | columns


SIMPLE = {"observation": "x", "action": "a", "reward": "r"}


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_every_container_gives_the_same_rows(saved, tmp_path, caplog):
    table, lines = pa.table(COLUMNS), CSV.splitlines(keepends=True)
    pq.write_table(table, tmp_path / "logs.parquet")
    feather.write_feather(table, tmp_path / "logs.arrow")
    pq.write_to_dataset(table, tmp_path / "spark", partition_cols=["shop"])
    saved(b"", "spark/_SUCCESS")
    with zipfile.ZipFile(tmp_path / "logs.zip", "w") as archive:
        for number, part in enumerate((lines[1:3], lines[3:])):
            archive.write(saved("".join([lines[0], *part]), f"parts/{number}.csv"), f"logs/{number}.csv")
        archive.writestr("__MACOSX/logs/._0.csv", b"\0")
    with_nan = [
        record | {"stock": record["stock"] or float("nan"), "note": n or "a"} for n, record in enumerate(RECORDS)
    ]
    sources = [
        saved(CSV),
        saved(CSV.replace(",", "\t"), "logs.tsv"),
        saved(gzip.compress(CSV.encode()), "logs.csv.gz"),
        saved(bz2.compress(CSV.encode()), "logs.csv.bz2"),
        saved("\n".join(map(json.dumps, RECORDS)), "logs.jsonl"),
        saved("\n".join(map(json.dumps, with_nan)), "python.json"),
        saved(json.dumps(RECORDS, indent=1), "list.json"),
        *(tmp_path / name for name in ("logs.parquet", "logs.arrow", "spark", "logs.zip", "parts", "parts/*.csv")),
        table,
        table.to_batches()[0],
        COLUMNS,
        RECORDS,
        np.rec.fromarrays(list(COLUMNS.values()), names=list(COLUMNS)),
    ]
    for source in sources:
        assert rows(source) == EXPECTED, source
    assert not warnings_in(caplog)


def test_a_data_frame_may_have_categories_an_index_and_other_objects():
    need("pandas")
    import pandas

    frame = pandas.DataFrame(COLUMNS).assign(note=[object(), 1, "a", None, 2.5])
    frame["day"] = pandas.to_datetime(frame["day"]).dt.tz_localize("UTC")
    frame["offer"] = pandas.Categorical(frame["offer"], ["unused", "none", "email", "call"])
    assert rows(frame.astype({"stock": "Float64", "closed": "boolean"}).set_index(["shop", "day"])) == EXPECTED
    binned = rlpipe.load(pandas.DataFrame(simple(x=pandas.cut([1, 9, 99], [0, 5, 10]))), columns=SIMPLE)
    assert binned.metadata["names"]["observation"] == ["x=(0, 5]", "x=(5, 10]", "x is missing"]


def test_a_polars_frame_may_be_lazy_and_have_categories():
    need("polars")
    import polars

    frame = polars.DataFrame(COLUMNS).with_columns(polars.col("day").str.to_date())
    frame = frame.cast({"region": polars.Categorical, "offer": polars.Enum(["unused", "none", "email", "call"])})
    assert rows(frame) == rows(frame.lazy()) == EXPECTED


SPELLINGS = {
    "byte-order mark and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "decimal commas": GERMAN,
    "thousands points": "sep=;\n" + GERMAN.replace("1500,5", "1.500,5"),
    "thousands spaces": GERMAN.replace("1500,5", "1\u00a0500,5"),
    "thousands commas": CSV.replace("1500.5", '"$1,500.50"').replace("-7", "(7)"),
    "title": "Shops, January,,,,,\n\n# exported today\n" + CSV,
    "empty rows": CSV.replace("\na,2024-01", "\n\n,,,,,,\n  \na,2024-01") + "\n,,,,,,\n",
    "spaces and case": CSV.replace(",", " , ").replace("stock", "Stock").replace("true", "TRUE"),
    "trailing delimiters": CSV.replace("e\n", "e,\n"),
    "other words for gaps and flags": CSV.replace("north,,", "north,n/a,")
    .replace("true", "yes")
    .replace("false", "no"),
    "day first": CSV.replace("2024-01-31", "31/01/2024")
    .replace("2024-02-01", "1/2/2024")
    .replace("2024-02-02", "2/2/2024"),
    "month names": CSV.replace("2024-01-31", "31 Jan 2024")
    .replace("2024-02-0", "X")
    .replace("X1", "1 Feb 2024")
    .replace("X2", "2 Feb 2024"),
    "hours": CSV.replace("2024-01-31", "1/31/24 12:05 AM")
    .replace("2024-02-01", "1/31/24 9:00 AM")
    .replace("2024-02-02", "1/31/24 1:00 PM"),
    "zones": CSV.replace("2024-01-31", "2024/01/31 12:00+05:30")
    .replace("2024-02-01", "2024/01/31 07:00Z")
    .replace("2024-02-02", "2024/01/31 03:00-0500"),
    "percentages": CSV.replace(",1.25,", ",125%,").replace(",4.5,", ",450 %,"),
    "quarters": CSV.replace("2024-01-31", "Q4 2023").replace("2024-02-01", "Q1 2024").replace("2024-02-02", "Q2 2024"),
    "years and weeks": CSV.replace("2024-01-31", "2023-W52").replace("2024-02-", "2024-W"),
    "other spaces and accents": CSV.replace("\na,2024-01", "\na\u00a0e\u0301,2024-01").replace("\na,", "\na \u00e9,"),
    "numbered names": CSV.replace("2024-01-31", "week 9")
    .replace("2024-02-01", "week 10")
    .replace("2024-02-02", "week 11"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spreadsheets_spelling_gives_the_same_rows(saved, spelling):
    assert rows(saved(SPELLINGS[spelling])) == EXPECTED


FAULTS = {
    r"row 2 \(line 4\): 'offer' is missing, but every row needs its action": CSV.replace("email", ""),
    r"row 3 \(line 8\): 'cost' is missing": "title\n\n"
    + CSV.replace("\nb,2024-01", "\n\nb,2024-01").replace(",4,", ",NaN,"),
    r"row 4 \(line 6\): 'day' repeats the order .* of row 1 \(line 3\), in the episode 'a'": CSV.replace(
        "02-02", "02-01"
    ),
    r"line 2\): 'shop' is missing": CSV.replace("\nb,2024-02", "\n,2024-02"),
    r"line 4\): 'stock' holds numbers, but here has '#DIV/0!'": CSV.replace("4.5", "#DIV/0!"),
    r"line 4\): 'stock' is inf": CSV.replace("4.5", "inf"),
    r"line 6\): 'cost' must be a number, but is '5 EUR'": CSV.replace(",5,", ",5 EUR,"),
    r"'closed' must be 0 or 1": CSV.replace("true", "2").replace("false", "0"),
    r"'closed' must be 0 or 1, or true or false, but is 'WAHR'": CSV.replace("true", "WAHR"),
    r"cut short or damaged": gzip.compress(CSV.encode())[:-20],
    r"whether the day or the month comes first": CSV.replace("2024-01-31", "1/3/2024")
    .replace("2024-02-0", "2/X")
    .replace("X1", "1/2024")
    .replace("X2", "2/2024"),
    r"'day' holds dates, but here has '2024-02-30'": CSV.replace("02-02", "02-30"),
    r"'1.500', and nothing in the table tells": GERMAN.replace("1500,5", "1.500")
    .replace("4,5", "4")
    .replace("1,25", "1"),
    r"line 4: it has 8 cells, but the header has 7": CSV.replace("4.5", "4,5"),
    r"last line holds totals": CSV + "Total,,,1500,,15.25,\n",
    r"no column 'stock', which columns gives as observation. Is it 'stocks'": CSV.replace("stock", "stocks"),
    r"2 columns named 'stock'": CSV.replace("closed", "stock"),
    r"has no rows": CSV.partition("\n")[0],
    r"is empty": "",
    r"line 2\): 'region' is b's.xfcd', which is not UTF-8": CSV.replace("south", "süd").encode("cp1252"),
    r"is not UTF-8 text": CSV.encode("utf-16"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_with_its_row(saved, message):
    with pytest.raises(rlpipe.DataError, match=message):
        rows(saved(FAULTS[message], "logs.csv.gz" if "cut short" in message else "logs.csv"))


def test_without_roles_the_error_shows_the_columns_and_a_command(saved):
    path = saved("A title\n" + GERMAN)
    with pytest.raises(rlpipe.DataError, match="columns shop, day, region, stock, offer, cost, closed") as caught:
        rlpipe.load(path)
    assert f"rlpipe train data.path={path} data.columns.observation=" in str(caught.value)
    assert "data.columns.action=offer data.columns.cost=cost" in str(caught.value)
    with pytest.raises(rlpipe.DataError, match="Save the sheet as CSV"):
        rlpipe.load(saved(b"PK", "logs.xlsx"))


@pytest.mark.parametrize(
    ("roles", "episodes", "terminals", "said"),
    [
        ({}, [0, 1, 2, 3], [1, 1, 1, 1], "each row is one decision"),
        ({"order": "t"}, [0, 0, 0, 0], [0, 0, 0, 0], "one long episode"),
        ({"episode": "id"}, [0, 0, 1, 1], [0, 1, 0, 1], "each ends in a terminal"),
        ({"episode": "id", "timeout": "flag"}, [0, 0, 1, 1], [0, 0, 0, 1], "each ends in a terminal"),
        ({"terminal": "flag"}, [0, 0, 1, 1], [0, 1, 0, 0], "Flags end the episodes"),
        ({"not_terminal": "flag"}, [0, 1, 1, 2], [1, 0, 1, 1], "Flags end the episodes"),
        ({"episode": "id", "not_terminal": "flag"}, [0, 1, 2, 3], [1, 0, 1, 1], "2 flags come before the last row"),
    ],
)
def test_the_roles_decide_the_episodes(caplog, roles, episodes, terminals, said):
    found = rows(simple(id=[9, 9, 10, 10], t=[0, 1, 2, 3], flag=[0, 1, 0, 0]), SIMPLE | roles)
    assert (found["episode"], found["terminal"]) == (episodes, terminals)
    assert said in caplog.text


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(-2, 2), st.integers(-(2**63), 2**63 - 1)), min_size=1, unique=True), st.data())
def test_rows_in_any_order_are_sorted_as_python_sorts_them(keys, data):
    ids, times = zip(*keys, strict=True)
    scale = data.draw(st.sampled_from([1, 2**60]))
    table = simple(id=[each * scale for each in ids], t=list(times), r=list(range(len(keys))))
    found = rows(table, SIMPLE | {"episode": "id", "order": "t"})
    assert found["reward"] == sorted(range(len(keys)), key=keys.__getitem__)
    assert found["episode"] == [sorted(set(ids)).index(each) for each in sorted(ids)]


def test_lists_dates_nested_columns_and_patterns(saved):
    roles = SIMPLE | {"observation": ["v", "day", "user", "f_*"]}
    table = simple(v=[[1, 2], None, [3, None]], day=["2024-01-01T12:00", "2024-01-03T00:00", "2024-01-02T00:00"])
    table |= {"user": [{"age": 30}, {"age": 40}, {"age": 50}], "f_10": [1] * 3, "f_9": [0] * 3}
    text = 'v,day,user.age,f_10,f_9,a,r\n"[1, 2]",2024-01-01 12:00,30,1,0,go,1\n'
    text += ",2024-01-03,40,1,0,go,1\n[3. nan],2024-01-02,50,1,0,go,1"
    for source in (table, pa.table(table), saved(text)):
        buffer = rlpipe.load(source, columns=roles)
        names = ["v[0]", "v[1]", "v[0] is missing", "v[1] is missing", "day", "user.age", "f_9", "f_10"]
        assert buffer.metadata["names"] == {"observation": names, "action": ["a"]}
        expected = [[1, 2, 0, 0, 0.5, 30, 0, 1], [2, 2, 1, 1, 2, 40, 0, 1], [3, 2, 0, 1, 1, 50, 0, 1]]
        assert buffer[:]["observation"].tolist() == expected
    with pytest.raises(rlpipe.DataError, match=r"row 2: 'x' has lists of 2, but here has \[1\]"):
        rows(simple(x=[[1, 2], [3, 4], [1]]), SIMPLE)


@pytest.mark.parametrize(
    ("cells", "categorical", "labels", "actions"),
    [
        ("0 3 1", None, (0, 1, 2, 3), [0, 3, 1]),
        ("0 3 1", "x", (0, 1, 2, 3), [0, 3, 1]),
        ("0.0 3.0 1.0", None, (0, 1, 2, 3), [0, 3, 1]),
        ("-1 500 0", None, (-1, 0, 500), [0, 2, 1]),
        ("0 3 1", [], None, [[0], [3], [1]]),
        ("0.5 3 1", None, None, [[0.5], [3], [1]]),
        ("4.99 10 4.99", "a", (4.99, 10), [0, 1, 0]),
        ("007 7 010", "a", ("007", "010", "7"), [0, 2, 1]),
        ("True False True", None, (False, True), [1, 0, 1]),
        ("0% 10% 5%", None, ("0%", "10%", "5%"), [0, 1, 2]),
        ("None NA 10mg", None, ("10mg", "NA", "None"), [2, 1, 0]),
    ],
)
def test_an_action_is_a_label_or_an_amount(saved, cells, categorical, labels, actions):
    path = saved("x,a,r\n" + "".join(f"1,{cell},0\n" for cell in cells.split()))
    buffer = rlpipe.load(path, columns=SIMPLE | {"categorical": categorical})
    assert (repr(Coding.of(buffer.metadata).labels), buffer[:]["action"].tolist()) == (repr(labels), actions)


def test_several_action_columns_are_a_vector_or_a_logged_combination():
    table = simple(a=["up", "down", "up"], b=[1, 2, 2], c=[0.5, 1, 2])
    assert rows(table, SIMPLE | {"action": ["c", "b"]})["action"] == [[0.5, 1], [1, 2], [2, 2]]
    assert rows(table, SIMPLE | {"action": ["a", "b"], "categorical": "b"})["action"] == [1, 0, 2]
    with pytest.raises(rlpipe.DataError, match="labels in 'a' and numbers in 'b'"):
        rows(table, SIMPLE | {"action": ["a", "b"]})


@pytest.mark.parametrize(
    "mask",
    [
        {"m": [[1, 0, 1], [1, 1, 0], [0, 0, 1]]},
        {"m": ["[True, False, True]", "1|1|0", "[0. 0. 1.]"]},
        {"m": [["wait", "call"], ["call", "mail", "never logged"], ["wait"]]},
        {
            "m": pa.ListArray.from_arrays(
                [0, 2, 4, 5], pa.array(["wait", "call", "call", "mail", "wait"]).dictionary_encode()
            )
        },
        {"m": ["wait|call", "['call', 'mail']", "wait"]},
        {"can_wait": [1, 0, 1], "can_mail": [0, 1, 0], "can_fax": [1, 1, 1], "can_call": [True, True, False]},
        {"m0": [1, 1, 0], "m1": [0, 1, 0], "m2": [1, 0, 1]},
    ],
)
def test_an_action_mask_has_flags_or_labels(mask):
    roles = SIMPLE | {"action_mask": list(mask), "probability": "p"}
    found = rlpipe.load(simple(a=["call", "mail", "wait"], p=[0.5, 0.25, 1], **mask), columns=roles)[:]["info"]
    assert found["action_mask"].tolist() == [[1, 0, 1], [1, 1, 0], [0, 0, 1]]
    assert found["probability"].tolist() == [0.5, 0.25, 1]
    with pytest.raises(rlpipe.DataError, match="row 2: 'a' is 'mail', which the row's action_mask does not allow"):
        rlpipe.load(
            simple(
                a=["call", "mail", "mail", "wait"],
                p=[1] * 4,
                **{k: pa.array(v).take([0, 1, 2, 2]) for k, v in mask.items()},
            ),
            columns=roles,
        )


def test_a_mask_tells_of_actions_that_were_never_logged():
    buffer = rlpipe.load(simple(a=[0, 2], m=[[1, 1, 0, 1], [0, 0, 1, 1]]), columns=SIMPLE | {"action_mask": "m"})
    assert (buffer[:]["action"].tolist(), Coding.of(buffer.metadata).labels) == ([0, 2], (0, 1, 2, 3))


@pytest.mark.parametrize(
    ("table", "roles", "message"),
    [
        (simple(p=[0.5, 0]), {"probability": "p"}, "row 1: 'p' is 0.0, but a logged action's probability is above 0"),
        (simple(x=[1]), {"observation": ["x", "r"]}, "'r' is both the reward and part of the observation"),
        (simple(z=[1]), {"categorical": "z"}, "'z', which is in neither observation nor action"),
        (simple(x=[f"id{each}x" for each in range(2001)]), {}, "2,001 distinct labels"),
        (simple(t=["Mon", "Tue"]), {"order": "t"}, "must be a number or a date"),
        (simple(t=[1, 1]), {"order": "t"}, "there is no episode column"),
    ],
)
def test_roles_that_do_not_fit_are_refused(table, roles, message):
    with pytest.raises(rlpipe.DataError, match=message):
        rows(table, SIMPLE | roles)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["north", "North"], "both 'North' and 'north'"),
        (["1", "2", "3+"], "text among its numbers, such as '3+'"),
        (["1.5", "2.5"], "numbers stored as text"),
        ([f"{each} kg" for each in range(30)], "numbers with units"),
        ([1_700_000_001, 1_700_000_500], "varies too little for float32"),
        ([None, None], "missing in every row"),
    ],
)
def test_a_doubtful_column_gets_a_warning(caplog, cells, message):
    rows(simple(x=cells), SIMPLE)
    assert [message in each for each in warnings_in(caplog)] == [True]


def test_long_ids_and_leading_zeros_keep_episodes_apart(saved):
    for ids in (["007", "7"], [str(10**20), str(10**20 + 1)]):
        path = saved("id,x,a,r\n" + "".join(f"{each},1,go,1\n" for each in ids))
        buffer = rlpipe.load(path, columns=SIMPLE | {"episode": "id"})
        assert (buffer[:]["episode"].tolist(), list(buffer.metadata["episode_index"])) == ([0, 1], ids)


def test_several_tables_share_one_coding():
    found = rows([simple(x=["n", "s"], a=["up", "up"]), simple(x=["e"], a=["down"])], SIMPLE)
    assert (found["observation"], found["action"]) == ([[0, 1, 0], [0, 0, 1], [1, 0, 0]], [1, 1, 0])


def test_a_given_coding_is_kept_and_new_actions_follow_its_own(caplog):
    coding = Coding.of(rlpipe.load(COLUMNS, columns=ROLES).metadata)
    other = COLUMNS | {"region": ["east"] * 5, "stock": [None] * 5, "offer": ["none", "bribe", "none", "none", "call"]}
    episodes = Sources(other, LoadOptions(columns=ROLES, coding=coding)).episodes()
    assert episodes.observations["observation"].tolist() == [[0, 0, 0, 375, 1]] * 5
    assert episodes.columns["action"].tolist() == [2, 3, 0, 2, 2]
    assert Coding.of(episodes.metadata).labels == ("call", "email", "none", "bribe")
    assert "'region' has 'east', which the policy was not trained on" in caplog.text


def test_rllibs_column_names_are_a_table_only_with_roles(tmp_path):
    columns = {"obs": [[0.5], [1.5]], "actions": [1, 0], "rewards": [1.0, 2.0], "bonus": [5, 6]}
    pq.write_table(pa.table(columns), path := tmp_path / "0.parquet")
    assert rows(path, {"observation": "obs", "action": "actions", "reward": "bonus"})["reward"] == [5, 6]


def test_a_file_of_many_blocks_may_change_its_types_late(saved):
    count, rng = 60_000, random.Random(0)
    places = rng.sample(range(count), count)
    lines = [f'{each // 7},{each % 7},{each},"{"a, b" if each % 2 else "c"}",{each},{"." * 20}' for each in places]
    lines += [f'{count},0,n/a,c,0.5,"two\nlines"']
    found = rlpipe.load(
        saved("id,t,x,a,r,note\n" + "\n".join(lines)), columns=SIMPLE | {"episode": "id", "order": "t"}
    )[:]
    assert np.array_equal(found["observation"][:-1, 0], np.arange(count))
    assert np.array_equal(found["action"][:-1], 1 - np.arange(count) % 2)
    assert (found["observation"][-1].tolist(), found["next", "reward"][-1].item()) == ([(count - 1) / 2, 1], 0.5)


def test_the_open_bandit_dataset_is_one_decision_per_row(real):
    path = real("tables/obd_men_random.csv")
    roles = {"observation": ["position", "user_feature_*", "user-item_affinity_*"], "categorical": "item_id"}
    roles |= {"action": "item_id", "reward": "click", "probability": "propensity_score"}
    found = rlpipe.load(path, columns=roles)[:]
    with path.open(newline="") as file:
        records = list(csv.DictReader(file))
    labels = sum(len({record[f"user_feature_{number}"] for record in records}) for number in range(4))
    assert found["observation"].shape == (10_000, 1 + labels + 34)
    assert found["action"].tolist() == [int(record["item_id"]) for record in records]
    assert (found["next", "reward"].sum(), found["next", "terminal"].all()) == (46, True)


def test_reagents_shuffled_parts_give_the_successors_that_it_stores(real):
    path = real("tables/reagent_cartpole.zip")
    roles = {"action": "action", "reward": "reward", "episode": "mdp_id", "order": "sequence_number"}
    roles |= {"not_terminal": "not_terminal", "action_mask": "possible_actions_mask"}
    found, stored = (
        rlpipe.load(path, columns=roles | {"observation": f"{each}state_features"})[:] for each in ("", "next_")
    )
    known = found["next", "known"][:, 0]
    assert (len(found), int(found["episode"][-1]) + 1, int(known.sum())) == (323, 18, 323 - 18)
    assert found["next", "observation"][known].equal(stored["observation"][known])
