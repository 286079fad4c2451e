"""What release 0.1 stored, and a program written for it, must keep working.

fixtures/make_release.py made the fixtures and the expected values with that release. If a test here fails, mend the
code, and do not make them again. Only public names are used, so that no move inside the package touches this file.
"""

import importlib.util
import json
import os
import runpy
from pathlib import Path

import numpy as np
import pytest

import rlpipe
from fixtures import make_release as release
from fixtures.user_code import command

PROGRAM = runpy.run_path(str(release.RELEASE / "program.py"))
# Tracing a ResNet takes several seconds, so these stand for states, discrete actions and cameras.
QUICK_EXPORTS = ("state.onnx", "discrete.pt2", "tdmpc.pt2")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    release.unpack(tmp_path, "data")
    return tmp_path


def need(module):
    if importlib.util.find_spec(module) is None:
        (pytest.fail if os.environ.get("RLPIPE_TEST_STRICT") else pytest.skip)(f"{module} is not installed")


def assert_holds(found, stored, tolerance, where="it"):
    """Mappings may have gained keys. Floats are compared with a tolerance, since processors round differently."""
    if isinstance(stored, dict):
        assert not stored.keys() - found.keys(), f"{where} has lost keys"
        for key in stored:
            assert_holds(found[key], stored[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(stored, list):
        assert len(found) == len(stored), f"{where} is {found}, and was {stored}"
        for index, pair in enumerate(zip(found, stored, strict=True)):
            assert_holds(*pair, tolerance, f"{where}[{index}]")
    elif isinstance(stored, float):
        assert found == pytest.approx(stored, rel=tolerance, abs=tolerance), where
    else:
        assert found == stored, where


@pytest.mark.heavy
@pytest.mark.parametrize("name", release.RUNS)
def test_a_stored_run_acts_and_resumes_as_in_the_release(name, root):
    release.unpack(root, name)
    expected = release.expected(name)
    assert_holds(release.describe_run(name), expected["stored"], 1e-4, "stored")
    release.resume(name)
    assert_holds(release.describe_run(name), expected["resumed"], 5e-4, "resumed")


def test_a_stored_outside_class_is_not_imported_unasked(root):
    release.unpack(root, "outside_class")
    with pytest.raises(rlpipe.RlpipeError, match=release.OUTSIDE):
        rlpipe.fit("resume=runs/outside_class", "train.steps=8")


def test_a_stored_run_is_evaluated_on_the_same_held_out_episodes(root):
    release.unpack(root, "holdout")
    command("eval", "run=runs/holdout", "device=cpu")
    stored = release.expected("holdout")["stored"]["runs/holdout"]["summary"]["validation"]
    found = json.loads(Path("runs/holdout/eval.json").read_text())["validation"]
    assert_holds(found, {key: stored[key] for key in ("episodes", "action_error")}, 1e-4)


@pytest.mark.heavy
def test_a_stored_sweep_is_not_trained_again(root):
    def results():
        paths = [path for pattern in ("*.pt", "metrics.jsonl", "summary.json") for path in root.rglob(pattern)]
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in paths}

    release.unpack(root, "sweep")
    before = results()
    assert len(before) == 4 * 3
    command("train", *release.SWEEP)
    assert results() == before


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK_EXPORTS else [pytest.mark.slow]) for name in release.EXPORTS]
)
def test_a_fresh_export_can_replace_the_stored_one(name, root):
    if name.endswith(".onnx"):
        need("onnxruntime")
    release.unpack(root, "exports", release.EXPORTS[name][0].partition("/")[0])
    expected = release.expected("exports")[name]
    if name.endswith(".onnx"):  # A program is promised to load only in the version of PyTorch that wrote it.
        assert_holds(release.describe_export(root / "exports" / name), expected, 1e-4, "stored")
    release.export(name, name)
    assert_holds(release.describe_export(root / name), expected, 1e-4, "fresh")


@pytest.mark.parametrize("kind", release.CONVERTED)
def test_converted_data_with_cameras_gives_the_same_rows(kind, root):
    release.unpack(root, "converted")
    found, expected = release.describe_data(f"converted/{kind}"), release.expected("converted")[kind]
    for camera, colours in expected.pop("frames").items():
        # Video decoders may round colours differently.
        np.testing.assert_allclose(found["frames"][camera], colours, atol=2 if kind == "lerobot" else 1e-3)
    assert_holds(found, expected, 1e-6)


def test_a_fresh_audit_has_all_that_the_stored_one_has():
    stored, found = json.loads((release.RELEASE / "audit.json").read_text()), release.audit()
    # Texts for people may be reworded, and new kinds of finding may join.
    assert all(isinstance(found[key], str) and stored.pop(key) for key in ("source", "layout"))
    findings = {finding["kind"]: finding for finding in found["findings"]}
    for finding in stored.pop("findings"):
        assert finding.pop("message") and findings[finding["kind"]]["message"]
        assert_holds(findings[finding["kind"]], finding, 1e-5, finding["kind"])
    assert_holds(found, stored, 1e-5)


@pytest.mark.heavy
@pytest.mark.parametrize("part", PROGRAM["PARTS"], ids=lambda part: part.__name__)
def test_a_program_written_for_the_release_runs(part):
    if module := PROGRAM["EXTRAS"].get(part):
        need(module)
    part()
