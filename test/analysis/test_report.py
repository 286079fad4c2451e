"""The report, on run folders whose scores are made up so that the right table is known."""

import csv
import itertools
import json
import shutil

import hypothesis
import numpy as np
import pytest
import scipy.stats
import yaml
from hypothesis import given
from hypothesis import strategies as st

import rlpipe
from helpers import ROOT, browse, compose_once
from rlpipe.analysis.report.cells import find_cells
from rlpipe.analysis.report.markup import as_csv, as_latex, as_markdown, as_text
from rlpipe.analysis.report.page import as_html, band
from rlpipe.analysis.report.results import interquartile_mean, stratified_interval
from rlpipe.analysis.report.tables import document
from rlpipe.runs.folder import RunFolder

HOPPER, WALKER = "task=hopper-medium-expert-v2", "task=walker2d-medium-v2"
HOSTILE = "=1+1 <img src=x onerror=alert(1)> \\input{x} & 5% $a_$ | *b* [c](d)"


@pytest.fixture
def add(tmp_path):
    numbers = itertools.count()

    def add(settings, *scores, first_seed=0, official=True, mujoco="3.8.1", name=None):
        """One run per score. Halfway, each scored 30 more than at its end. None leaves a run unfinished."""
        settings = compose_once(tuple(settings.split()))
        for seed, score in enumerate(scores, first_seed):
            settings = settings.model_copy(update={"seed": seed, "algo_name": name or settings.algo_name})
            (folder := RunFolder(tmp_path / "runs" / f"run{next(numbers):02}")).path.mkdir(parents=True)
            folder.write_settings(settings)
            curve = {500: 99} if score is None else {500: score + 30, 1000: score}
            lines = [{"step": step, "eval/normalized_score": value} for step, value in curve.items()]
            folder.metrics.write_text("".join(json.dumps(line) + "\n" for line in lines))
            if score is not None:
                summary = {
                    "seed": settings.seed,
                    "steps": 1000,
                    "env": settings.env.id,
                    "simulator": {"mujoco": mujoco},
                }
                summary |= {"dataset": {"rows": 9, "official": official}, "eval": {"normalized_score": score}}
                folder.write_json(folder.summary, summary)
        return folder

    return add


def table(tmp_path, number=0):
    _, header, rows = document(find_cells([tmp_path])).tables[number]
    return [header, *rows]


def notes(tmp_path):
    return "\n".join(document(find_cells([tmp_path])).notes)


@pytest.mark.heavy
def test_the_table_by_hand(add, tmp_path):
    add(f"{HOPPER} algo=iql", 10, 20, 60)
    add(f"{WALKER} algo=iql", 40, 50, None, official=False)
    add(f"{WALKER} algo=dt", 5)
    failed = add(f"{HOPPER} algo=dt", None)
    failed.write_json(failed.failure, {"error": "loss became nan"})
    assert table(tmp_path) == [
        ["Task", "dt", "iql"],
        ["hopper-medium-expert-v2", "failed † (110.4)", "30.0 ± 26.5 (107.4)"],
        ["walker2d-medium-v2", "5.0 (67.6)", "45.0 ± 7.1 *† (80.9)"],
        ["IQM", "", "36.7 [20.0, 56.7] *†, 2 tasks"],
    ]
    simulator = "rlpipe/D4RL-Walker2d-v0 (mujoco 3.8.1)"
    assert [row[1:] for row in table(tmp_path, 1)[3:]] == [
        ["dt, target return 5000", "5.0", "1", "1,000", "67.6 ± 2.5 (CORL)", simulator],
        ["iql", "45.0 ± 7.1 *†", "2 of 3", "1,000", "80.9 ± 3.2 (CORL)", simulator],
    ]
    assert "iql, seed 2: unfinished at 500 updates" in notes(tmp_path)
    assert "dt, seed 0: failed (loss became nan)" in notes(tmp_path)
    assert "departs" not in notes(tmp_path)  # IQL has other defaults on these two tasks


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("change", "options", "labels"),
    [
        ("algo.beta=1", {}, ["iql", "iql algo.beta=1"]),
        ("train.steps=5", {}, ["iql", "iql train.steps=5"]),
        ("amp=bf16", {}, ["iql", "iql amp=bf16"]),
        ("data.qlearning_dataset=true", {}, ["iql", "iql data.qlearning_dataset=true"]),
        ("", {"mujoco": "3.2"}, ["iql mujoco=3.2", "iql mujoco=3.8.1"]),
        ("+env.kwargs.g=2", {}, ["iql"]),
        ("data.path=other.hdf5", {}, ["iql"]),
    ],
)
def test_runs_that_differ_are_never_averaged(add, tmp_path, change, options, labels):
    add(WALKER, 10)
    add(f"{WALKER} {change}", 20, first_seed=1, **options)
    assert sorted(cell.scores for cell in find_cells([tmp_path])) == [[10], [20]]
    assert table(tmp_path)[0][1:] == labels
    assert "IQM" not in as_text(find_cells([tmp_path]))  # one task, however its data or environment is varied


def test_what_cannot_change_a_score_keeps_no_runs_apart_and_a_seed_counts_once(add, tmp_path):
    add(WALKER, 10)
    add(f"{WALKER} log.every=3 compile=true device=cpu eval.seed=1 algo.beta=3", 20, first_seed=1)
    add(WALKER, 90)
    assert [cell.scores for cell in find_cells([tmp_path, tmp_path / "runs/run00"])] == [[10, 20]]
    assert "run02 repeats it" in notes(tmp_path)


def edit(folder, change):
    """Replace a run's recorded settings by what `change` makes of them."""
    folder.config.write_text(yaml.safe_dump(change(yaml.safe_load(folder.config.read_text())), sort_keys=False))


def test_a_users_algorithm_gets_a_column_for_each_of_its_settings(add, tmp_path):
    usual = {"lr": 0.1, "net": {"sizes": [8, 8]}, "target_return": "best"}
    for seed, algo in enumerate([usual, usual, usual | {"lr": 0.2}, usual | {"net": {"sizes": [4]}}]):
        edit(add(WALKER, seed, first_seed=seed, name="Mine"), lambda values, algo=algo: values | {"algo": algo})
    assert {cell.column: cell.scores for cell in find_cells([tmp_path])} == {
        "Mine algo.lr=0.1 algo.net.sizes=[8,8]": [0, 1],
        "Mine algo.lr=0.2 algo.net.sizes=[8,8]": [2],
        "Mine algo.lr=0.1 algo.net.sizes=[4]": [3],
    }
    edit(add(WALKER, 9, name="Mine"), lambda values: values | {"algo": {}})
    assert table(tmp_path)[0][1] == "Mine"


def test_a_released_run_shares_its_cell_with_one_that_has_the_newer_settings_at_their_defaults(tmp_path):
    shutil.unpack_archive(ROOT / "test/fixtures/release-0.1/holdout.tar.xz", tmp_path)
    (config,) = tmp_path.rglob("config.yaml")
    old = yaml.safe_load(config.read_text())
    new = compose_once((f"algo={old['algo_name']}", "task=custom")).model_dump(exclude={"out", "resume", "seeds"})
    new |= {key: new[key] | value if isinstance(value, dict) else value for key, value in old.items()}
    new["encoder"] |= {"shift": 0, "language": False}  # as a run with cameras fills them in
    new["seed"] = new["eval"]["seed"] = 7
    edit(RunFolder(shutil.copytree(config.parent, tmp_path / "new")), lambda _: new)
    assert [(cell.column, len(cell.runs)) for cell in find_cells([tmp_path])] == [(old["algo_name"], 2)]


def test_a_swept_setting_gives_columns_across_tasks_and_a_stray_change_shares_no_iqm(add, tmp_path):
    for task, beta in itertools.product([HOPPER, WALKER], [3, 6]):  # each is one task's default
        add(f"{task} algo.beta={beta}", beta)
    add(f"{HOPPER} algo=bc", 1)
    add(f"{WALKER} algo=bc algo.lr=0.1", 2)
    assert table(tmp_path)[0] == ["Task", "bc", "bc algo.lr=0.1", "iql algo.beta=3", "iql algo.beta=6"]
    assert table(tmp_path)[-1] == ["IQM", "", "", "3.0, 2 tasks", "6.0, 2 tasks"]
    assert "no interval where a task has a single seed" in notes(tmp_path)
    assert "departs" not in notes(tmp_path)  # the columns' names say it all


@hypothesis.settings(max_examples=30)
@given(st.lists(st.floats(-100, 100), min_size=1, max_size=30))
def test_the_interquartile_mean_is_scipys_trimmed_mean(scores):
    assert interquartile_mean(np.array(scores)) == pytest.approx(scipy.stats.trim_mean(scores, 0.25), abs=1e-9)


def test_the_interval_is_scipys_stratified_bootstrap():
    rng = np.random.default_rng(1)
    by_task = [rng.normal(mean, 5, seeds) for mean, seeds in [(20, 5), (50, 8), (55, 5), (100, 6)]]

    def statistic(*tasks, axis):
        return scipy.stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis)

    expected = scipy.stats.bootstrap(by_task, statistic, method="percentile", rng=rng).confidence_interval
    assert stratified_interval(by_task) == pytest.approx(expected, abs=0.15)
    assert stratified_interval([[1, 1], [50, 50], [99, 99]]) == (50, 50)  # tasks are never redrawn


def test_the_band_covers_the_runs_that_the_score_counts(add, tmp_path):
    add(WALKER, 10, 20, None)
    steps, mean, std = band(*find_cells([tmp_path]))
    assert (steps, mean.tolist(), std.tolist()) == ([500, 1000], [45, 15], pytest.approx([50**0.5] * 2))


def test_names_from_users_are_escaped(add, tmp_path):
    add(WALKER, -10, name=HOSTILE)
    cells = find_cells([tmp_path])
    (row,) = csv.DictReader(as_csv(cells).splitlines())
    assert (row["algorithm"], row["mean"]) == (f"'{HOSTILE}", "-10.0")
    assert r"=1+1 \<img src=x onerror=alert(1)\> \\input{x} \& 5% \$a\_\$ \| \*b\* \[c\](d) |" in as_markdown(cells)
    assert r"\textbackslash{}input\{x\} \& 5\% \$a\_\$ \textbar{} {*}b{*} {[}c{]}(d) \\" in as_latex(cells)


def test_what_cannot_be_read_is_named_and_left_out(add, tmp_path, caplog):
    add(WALKER, 10)
    add(WALKER, 20, first_seed=1).summary.write_text('{"format": 1, "eval": {"normalized_score": "high"}}')
    add(WALKER, 30, first_seed=2).config.write_text("lr: 3")
    (tmp_path / "runs/loop").symlink_to(tmp_path)
    assert [cell.scores for cell in find_cells([tmp_path])] == [[10]]
    assert caplog.text.count("Leaving out") == 2
    (tmp_path / "empty").mkdir()
    for folder, message in {"empty": "found no run", "absent": "no such folder"}.items():
        with pytest.raises(rlpipe.RlpipeError, match=message):
            find_cells([tmp_path / folder])


@pytest.mark.heavy
def test_stored_runs_of_every_format_are_reported():
    stored = list(ROOT.glob("test/fixtures/run-format-*/*/config.yaml"))
    cells = find_cells([ROOT / "test/fixtures"])
    assert sum(len(cell.summaries) for cell in cells) == len(stored)
    assert not [cell.row for cell in cells if "eval.mapping" in cell.row]  # only the newer runs spell it out
    assert as_html(cells).count("<details>") == len(stored)


@pytest.mark.end_to_end
def test_the_page_in_a_browser(add, tmp_path):
    add(f"{HOPPER} algo.beta=1", 10, 20)
    add(WALKER, 40, 50, None, name=HOSTILE)
    cells = find_cells([tmp_path])
    assert "15.0 ± 7.1 (107.4)" in as_text(cells)
    (tmp_path / "page.html").write_text(as_html(cells), encoding="utf-8")

    with browse(tmp_path / "page.html") as page:
        assert page.locator("thead").first.locator("th").all_inner_texts() == ["Task", HOSTILE, "iql"]
        assert page.locator("tbody td").all_inner_texts()[:2] == ["", "15.0 ± 7.1 (107.4)"]
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
        assert not page.locator(".changed").first.is_visible()
        page.locator("summary").first.click()
        assert page.locator(".changed:visible").inner_text().split() == ["algo.beta", "1"]


def test_stock_physics_is_averaged_with_d4rls_neither_in_a_task_nor_across_tasks(add, tmp_path):
    add(f"{HOPPER} algo=iql", 10)
    add(f"{WALKER} algo=iql env.id=Walker2d-v4", 40)
    assert [row[0] for row in table(tmp_path)] == ["Task", "hopper-medium-expert-v2", "walker2d-medium-v2"]
    assert "never averaged" in notes(tmp_path)
    add(f"{WALKER} algo=iql", 60, first_seed=1)
    assert [row[1] for row in table(tmp_path)[2:]] == ["40.0 (80.9)", "60.0 (80.9)"]
