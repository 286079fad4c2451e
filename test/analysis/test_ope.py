"""`rlpipe ope` on runs: which logs it reads, what it writes, and what it refuses."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import rlpipe
from helpers import browse, command, fit
from rlpipe.analysis.ope import behaviour, fqe
from rlpipe.analysis.ope.evaluation import evaluate, save
from rlpipe.analysis.ope.page import as_html
from rlpipe.analysis.ope.summary import as_object, as_text
from rlpipe.analysis.report.cells import find_cells
from rlpipe.analysis.report.tables import document
from rlpipe.training.checkpoints import Checkpoints

HOSTILE = "<img src=x onerror=alert(1)> $a_$"
WEATHER, GOODS = np.array(["rain", "sun"]), np.array([HOSTILE, "ice"])
ROLES = {"observation": "[weather,noise]", "action": "offer", "reward": "sold", "episode": "week", "order": "day"}
# A week has three days. An offer that suits the weather sells 10, and another one 2. The logs offer at random.
DAYS = 1 + 0.5 + 0.25
GOOD, BAD, LOGGED = 10 * DAYS, 2 * DAYS, 6 * DAYS


def write_logs(path, weeks, seed=0, **changes):
    rng, rows = np.random.default_rng(seed), 3 * weeks
    weather, offer = rng.integers(2, size=(2, rows))
    columns = {"week": np.arange(rows) // 3, "day": np.arange(rows) % 3, "weather": WEATHER[weather]}
    columns |= {"noise": rng.normal(size=rows), "offer": GOODS[offer], "sold": np.where(weather == offer, 10, 2)}
    pyarrow.csv.write_csv(pa.table(columns | {name: change(columns) for name, change in changes.items()}), path)
    return str(path)


def train_on(logs, out, *more, **roles):
    words = [f"data.columns.{role}={name}" for role, name in (ROLES | roles).items() if name]
    quick = ("algo=discrete_cql", "algo.alpha=0", "algo.lr=0.02", "algo.discount=0.5", "train.steps=40")
    usual = () if "algo=bc" in more else quick
    fit(f"data.path={logs}", *words, *usual, "eval.every=40", "log.every=40", f"out={out}", *more)
    return str(out)


@pytest.fixture(autouse=True)
def few_updates(monkeypatch):
    monkeypatch.setattr(fqe, "UPDATES", (30, 30))
    monkeypatch.setattr(behaviour, "UPDATES", (24, 24))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The bad run takes the sales for a cost, and observes fewer columns."""
    folder = tmp_path_factory.mktemp("ope")
    logs = write_logs(folder / "logs.csv", 800)
    train_on(logs, folder / "runs/good", "checkpoint.every=20")
    train_on(logs, folder / "runs/bad", reward=None, cost="sold", observation="weather")
    return folder


@pytest.fixture
def runs(made, tmp_path):
    shutil.copytree(made / "runs", tmp_path / "runs")
    return [str(tmp_path / "runs" / name) for name in ("good", "bad")]


def values(result):
    return [each["value"] for each in (result["logged"], *result["policies"])]


@pytest.mark.end_to_end
def test_the_command_prints_json_and_the_report_ranks_by_it(runs, tmp_path):
    assert "Validation loss does not rank RL policies" in "".join(document(find_cells([tmp_path])).notes)
    done = command("rlpipe.ope", *runs, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert ([each["run"] for each in result["policies"]], result["best"]) == (runs, runs[0])
    assert (result["discount"], result["held_out"], result["checked_episodes"]) == (0.5, True, 160)
    assert values(result) == pytest.approx([LOGGED, GOOD, BAD], rel=0.04)
    for each in (result["logged"], *result["policies"]):
        assert each["low"] <= each["value"] <= each["high"]
        assert each["warnings"] == []
    assert list(result["policies"][0]["estimators"]) == ["fqe", "importance_sampling", "doubly_robust"]

    rows = document(find_cells([tmp_path])).tables[-1].rows
    assert [(row[1], row[2] == "logged behaviour") for row in rows] == [("1", False), ("2", True), ("3", False)]
    assert [float(row[3].split()[0]) for row in rows] == pytest.approx([GOOD, LOGGED, BAD], rel=0.04)


def test_other_logs_are_read_whole_and_each_policy_applies_its_own_coding(runs, tmp_path):
    """These logs have a label of the weather and an action that the runs never saw, and both sort first."""
    changes = {
        "weather": lambda rows: np.where(rows["week"] == 0, "fog", rows["weather"]),
        "offer": lambda rows: np.where(rows["week"] == 1, "0 goods", rows["offer"]),
        "sold": lambda rows: 1000 * rows["sold"],
    }
    other = write_logs(tmp_path / "other.csv", 500, seed=1, **changes)
    result = as_object(evaluate(runs, data=other, discount=1))
    assert (result["held_out"], result["checked_episodes"], result["rows"]) == (True, 500, 1500)
    assert values(result) == pytest.approx([18_000, 30_000, 6000], rel=0.05)


def test_the_logs_stay_best_when_no_policy_beats_them(runs, tmp_path):
    other = write_logs(tmp_path / "other.csv", 200, seed=1, sold=lambda rows: rows["noise"])
    found = evaluate(runs, data=other)
    assert as_object(found)["best"] is None
    assert as_text(found).endswith("Best: the logged behaviour. No policy is credibly better.")


def test_it_says_when_the_episodes_are_not_held_out(made, runs, tmp_path):
    given = as_object(evaluate(runs[:1], data=str(made / "logs.csv")))
    few = as_object(evaluate([train_on(write_logs(tmp_path / "few.csv", 60), tmp_path / "few")]))
    for result, note in ((given, "These episodes are not held out"), (few, "Only 12 episodes are held out")):
        assert (result["held_out"], result["checked_episodes"]) == (False, result["episodes"])
        assert result["notes"][0].startswith(note)
        assert "It was trained on these episodes, so the estimate may be too high." in result["policies"][0]["warnings"]


def test_one_long_episode_is_cut_into_pieces_with_a_warning(runs, tmp_path):
    other = write_logs(tmp_path / "other.csv", 400, seed=1, day=lambda _: np.arange(1200), week=lambda _: [0] * 1200)
    result = as_object(evaluate(runs[:1], data=other))
    assert values(result) == pytest.approx([12, 20], rel=0.08)
    assert "cut into 120 pieces of about 10 steps" in result["policies"][0]["warnings"][0]


def test_the_best_checkpoint_is_chosen_by_the_estimate(runs):
    good, bad = (Checkpoints(Path(run)) for run in runs)
    spoiled = good.load(40)
    spoiled["policy"]["weights"] = {
        name: -each if ".head." in name else each for name, each in spoiled["policy"]["weights"].items()
    }
    good.save(good.path(40), spoiled)
    save(found := evaluate(runs, checkpoint=None), as_best=True)
    steps = as_object(found)["policies"][0]["checkpoints"]
    assert {each["step"]: each["value"] for each in steps} == pytest.approx({20: GOOD, 40: BAD}, rel=0.05)
    assert (good.load("best")["step"], bad.load("best")["step"]) == (20, 40)
    assert rlpipe.load_policy(runs[0], "best").act({"weather": "sun", "noise": 0}) == "ice"


@pytest.mark.heavy
def test_a_recording_with_continuous_actions_is_estimated(train):
    run = train("algo=bc", "algo.lr=0.0001", "train.steps=1")
    found = evaluate([str(run)], discount=0.9)
    (policy,) = as_object(found)["policies"]
    # An untrained policy hardly pushes, and the point starts half a unit from 0 on average.
    assert policy["value"] == pytest.approx(-0.5 * sum(0.9 ** np.arange(20)), rel=0.25)
    assert list(policy["estimators"]) == ["fqe"]
    assert "Logs&#39; mean" in as_html(found)


def test_what_cannot_be_estimated_is_refused_with_its_cause(made, runs, train, tmp_path):
    cloned = train_on(made / "logs.csv", tmp_path / "bc", "algo=bc", "train.steps=1", reward=None)
    remembers, continuous = (str(train(f"algo={algo}", "train.steps=1", name=algo)) for algo in ("dt", "iql"))
    for given, options, message in [
        ([str(made / "nothing")], {}, "nothing"),
        ([cloned, *runs], {}, "put a run with a reward or a cost first"),
        ([remembers], {}, "what it remembers of the episode"),
        ([*runs, continuous], {}, "iql cannot act on|the actions of .*iql are 1 continuous"),
        (runs, {"data": write_logs(tmp_path / "one.csv", 1)}, "too few"),
        (runs, {"overrides": {"algo.lr": 1}}, "algo.lr cannot change here"),
        (runs * 51, {}, "at most 100"),
    ]:
        with pytest.raises(rlpipe.RlpipeError, match=message):
            evaluate(given, **options)


@pytest.mark.end_to_end
def test_the_page_in_a_browser(runs, tmp_path):
    found = evaluate([runs[0], str(shutil.move(runs[1], tmp_path / HOSTILE))])
    (tmp_path / "page.html").write_text(as_html(found), encoding="utf-8")
    with browse(tmp_path / "page.html") as page:
        assert page.locator(".verdict").inner_text() == f"Best: {runs[0]}"
        names = page.locator("#estimates tbody th").all_inner_texts()
        assert [name.removesuffix(" (!)") for name in names] == ["logged behaviour", runs[0], str(tmp_path / HOSTILE)]
        value, low, high = page.locator("#estimates tbody tr").nth(1).locator("td").first.inner_text().split()
        assert float(low.strip("[,")) <= float(value) == pytest.approx(GOOD, rel=0.04)
        assert float(value) <= float(high.strip("]"))
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
        rows = [row.split("\t") for row in page.locator(".departures").first.locator("tbody tr").all_inner_texts()]
        assert rows[0][:2] == ["all rows", "100%"]
        chosen = {row[0]: row[-1] for row in rows if row[0].startswith("weather")}
        assert chosen in ({"weather=sun": "ice (100%)"}, {"weather=rain": f"{HOSTILE} (100%)"})


@pytest.mark.slow
def test_real_recommender_logs_estimate_a_policy_near_their_click_rate(real, tmp_path, monkeypatch):
    """Clicks are so rare that no policy can be told from the logs, and the estimate must not pretend otherwise."""
    monkeypatch.undo()
    roles = {"observation": "[position,user_feature_0]", "action": "item_id", "reward": "click", "episode": None}
    roles |= {"order": None, "categorical": "[item_id,position]", "probability": "propensity_score"}
    run = train_on(real("tables/obd_men_bts.csv"), tmp_path / "run", **roles)
    result = as_object(evaluate([run], data=str(real("tables/obd_men_random.csv"))))
    assert (result["logged"]["value"], result["best"]) == (pytest.approx(0.0046), None)
    assert result["policies"][0]["low"] < 0.0046 < result["policies"][0]["high"] < 0.05
