"""Data sets by their id, from a hub on the loopback address."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import yaml
from huggingface_hub import constants, snapshot_download

import rlpipe
from helpers import column, fit
from recordings import write_lerobot

REPO, MINARI = "lerobot/pusht", "D4RL/door/human-v2"


class Hub:
    """Serves commits of folders, and lists the files whose content it has sent."""

    def __init__(self, folder):
        self.folder, self.revisions, self.fetched, self.requests, self.down = folder, {}, [], 0, False

    def push(self, repo, root, *tags):
        files = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.revisions |= {(repo, name): (commit, files) for name in (commit, "main", *tags)}
        return commit

    def push_lerobot(self, *tags, lengths=(5, 3, 4), version="v2.1"):
        return self.push(REPO, write_lerobot(self.folder / f"pushed-{len(self.revisions)}", version, lengths), *tags)

    def answer(self, method, path):
        """Return the status, the headers and the body."""
        self.requests += 1
        asked = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(resolve|tree|revision)/([^/]+)/?(.*))?", path)
        repo, verb, revision, name = (unquote(part or "") for part in asked.groups())
        if self.down:
            return 403, {}, b""
        if (repo, revision or "main") not in self.revisions:
            return (
                404,
                {"X-Error-Code": "RevisionNotFound" if (repo, "main") in self.revisions else "RepoNotFound"},
                b"",
            )
        commit, files = self.revisions[repo, revision or "main"]
        tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if verb == "resolve":
            self.fetched += [name] * (method == "GET")
            return 200, {"ETag": tags[name], "X-Repo-Commit": commit}, files[name]
        tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": tags[name]} for name in files]
        return 200, {}, json.dumps(tree if verb == "tree" else {"id": repo, "sha": commit}).encode()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(self.command, urlsplit(self.path).path)
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path / "lerobot"))
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
        monkeypatch.delenv("MINARI_REMOTE", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("RLPIPE_OFFLINE")  # only now that the client leads nowhere else
        yield hub
        server.shutdown()


def download_as_lerobot(home, **options):
    return snapshot_download(REPO, repo_type="dataset", revision="v3.0", cache_dir=home / "hub", **options)


def test_a_set_is_downloaded_once_and_then_loads_offline_even_in_part(hub, tmp_path, monkeypatch, caplog):
    commit = hub.push_lerobot()
    assert column(rlpipe.load(REPO)[:], "next", "reward") == list(range(1, 13))
    hub.fetched.clear()
    assert rlpipe.load("pusht").metadata["revision"] == commit
    hub.down = True
    assert len(rlpipe.load(REPO)) == 12
    assert "because the download failed" in caplog.text
    monkeypatch.setenv("RLPIPE_OFFLINE", "1")
    requests = hub.requests
    (tmp_path / f"cache/datasets--lerobot--pusht/snapshots/{commit}/data/chunk-000/episode_000001.parquet").unlink()
    assert len(rlpipe.load(REPO)) == 9
    assert "Missing episodes: 1" in caplog.text
    assert (hub.fetched, hub.requests) == ([], requests)


def test_a_set_that_cannot_be_had_is_named_with_its_address(hub, monkeypatch):
    hub.push_lerobot()
    with pytest.raises(rlpipe.DataError, match=r"download failed.*huggingface.co/datasets/someone/absent"):
        rlpipe.load("someone/absent")
    with pytest.raises(rlpipe.DataError, match="has no revision 'v9'"):
        rlpipe.load(f"{REPO}@v9")
    requests = hub.requests
    with pytest.raises(rlpipe.DataError, match=r"^logs/may.csv: no such file$"):
        rlpipe.load("logs/may.csv")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(rlpipe.DataError, match="HF_HUB_OFFLINE forbids downloads"):
        rlpipe.load(REPO)
    monkeypatch.setenv("RLPIPE_OFFLINE", "1")
    with pytest.raises(rlpipe.DataError, match="RLPIPE_OFFLINE forbids downloads"):
        rlpipe.load(REPO)
    assert (hub.fetched, hub.requests) == ([], requests)


@pytest.mark.parametrize(
    ("variable", "home"),
    [
        ("HF_LEROBOT_HOME", "set"),
        ("HF_HOME", "set/lerobot"),
        ("XDG_CACHE_HOME", "set/huggingface/lerobot"),
        ("HF_HOME", "user/.cache/huggingface/lerobot"),
    ],
)
def test_a_whole_copy_in_lerobots_home_is_read_without_asking_the_hub(hub, tmp_path, monkeypatch, variable, home):
    for name in ("HF_LEROBOT_HOME", "HF_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv(variable, str(tmp_path / "set"))
    write_lerobot(tmp_path / home / REPO, "v3.0")
    assert (len(rlpipe.load(REPO, cameras=[])), hub.requests) == (12, 0)


def test_what_lerobot_has_downloaded_is_not_downloaded_again(hub, tmp_path, monkeypatch):
    hub.push_lerobot("v3.0", version="v3.0")
    download_as_lerobot(tmp_path / "lerobot")
    hub.fetched.clear()
    with monkeypatch.context() as patch:
        patch.setenv("RLPIPE_OFFLINE", "1")
        assert len(rlpipe.load(REPO)) == 12
    (tmp_path / "pushed-0/README.md").write_text("The tag stays behind.")
    hub.push(REPO, tmp_path / "pushed-0")
    assert (len(rlpipe.load(REPO)), hub.fetched) == (12, ["README.md"])


def test_lerobot_does_not_download_again_what_rlpipe_has(hub, tmp_path):
    hub.push_lerobot("v3.0", version="v3.0")
    (tmp_path / "lerobot/calibration").mkdir(parents=True)
    rlpipe.load(REPO)
    hub.fetched.clear()
    download_as_lerobot(tmp_path / "lerobot")
    assert hub.fetched == []


def test_metadata_in_lerobots_cache_does_not_hide_a_download_in_the_hubs(hub, tmp_path, monkeypatch):
    hub.push_lerobot("v3.0", version="v3.0")
    download_as_lerobot(tmp_path / "lerobot", allow_patterns="meta/")
    with monkeypatch.context() as patch:
        patch.setenv("RLPIPE_OFFLINE", "1")
        with pytest.raises(rlpipe.DataError, match="RLPIPE_OFFLINE forbids downloads"):
            rlpipe.load(REPO)
    snapshot_download(REPO, repo_type="dataset")
    hub.fetched.clear()
    assert (len(rlpipe.load(REPO)), hub.fetched) == (12, [])


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("lost", ["[dv]*/**/*", "data/**/*1.parquet", "videos/**/*1.mp4", "meta/episodes*"])
def test_an_incomplete_copy_does_not_hide_the_hub(hub, tmp_path, version, lost):
    hub.push_lerobot(version=version)
    for path in list(write_lerobot(tmp_path / "lerobot" / REPO, version).glob(lost)):
        path.unlink() if path.is_file() else shutil.rmtree(path, ignore_errors=True)
    assert len(rlpipe.load(REPO)) == 12


def test_an_incomplete_copy_serves_what_it_has(hub, tmp_path, caplog):
    min(write_lerobot(tmp_path / "lerobot" / REPO, "v2.1").rglob("*.mp4")).unlink()
    assert (len(rlpipe.load(REPO, cameras=[])), hub.requests) == (12, 0)
    assert len(rlpipe.load(REPO)) == 7  # the hub has no such set
    assert "Missing episodes: 0" in caplog.text


def test_a_copy_is_not_downloaded_again_for_files_that_the_hub_lacks_too(hub, tmp_path):
    root = write_lerobot(tmp_path / "lerobot" / REPO, "v2.1")
    info = json.loads((root / "meta/info.json").read_text())
    info["features"]["observation.images.never_uploaded"] = {"dtype": "video"}
    (root / "meta/info.json").write_text(json.dumps(info))
    hub.push(REPO, root)
    assert (len(rlpipe.load(REPO)), hub.fetched) == (12, [])
    info["data_path"] = info["data_path"].replace("episode_chunk", "episode_index")  # as in GR00T's sets
    (root / "meta/info.json").write_text(json.dumps(info))
    hub.push(REPO, root)
    (root / "data/chunk-001/episode_000002.parquet").unlink()
    assert len(rlpipe.load(REPO)) == 12


def test_a_revision_is_a_tag_a_branch_or_a_commit(hub, tmp_path):
    old = hub.push_lerobot("v1.0", "refs/pr/1", lengths=(2, 2))
    hub.push_lerobot()
    write_lerobot(tmp_path / "lerobot" / REPO, "v2.1", (3,))
    for name in (f"{REPO}@v1.0", f"{REPO}@refs/pr/1", "pusht@v1.0", f"{REPO}@{old}"):
        requests, buffer = hub.requests, rlpipe.load(name, cameras=[])
        assert (len(buffer), buffer.metadata["revision"]) == (4, old)
    assert hub.requests == requests
    joined = rlpipe.load([f"{REPO}@main", REPO, f"{REPO}@v1.0"], cameras=[])[:]
    assert joined["info", "source"].bincount().tolist() == [12, 3, 4]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_only_the_wanted_cameras_are_fetched(hub, tmp_path, version):
    root = write_lerobot(tmp_path / "set", "v2.1")
    info = json.loads((root / "meta/info.json").read_text())
    if version == "v3.0":  # its order of folders
        info["video_path"] = "videos/{video_key}/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.mp4"
    for name in ("observation.images.top", "observation.images.top_left"):
        info["features"][name] = {"dtype": "video"}
    for number, video in enumerate(sorted(root.rglob("*.mp4"))):
        content = video.read_bytes()
        video.unlink()
        for name in info["features"].keys() - {"action"}:
            path = root / info["video_path"].format(video_key=name, episode_chunk=number // 2, episode_index=number)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content + b"\0\0\0\x08free" * len(name))  # equal files would be fetched once
    (root / "meta/info.json").write_text(json.dumps(info))
    hub.push(REPO, root)

    def fetched_for(cameras):
        hub.fetched.clear()
        assert len(rlpipe.load(REPO, cameras=cameras)) == 12
        return [re.search(r"observation\.([^/]+)", name)[1] for name in sorted(hub.fetched) if name.endswith(".mp4")]

    assert fetched_for([]) == []
    assert fetched_for(["top"]) == ["images.top"] * 3
    assert sorted(fetched_for(None)) == ["image"] * 3 + ["images.top_left"] * 3


@pytest.mark.heavy
@pytest.mark.parametrize("local", [False, True])
def test_a_run_resumes_with_the_revision_that_it_read(hub, tmp_path, monkeypatch, local):
    commit, out = hub.push_lerobot(), tmp_path / "run"
    with monkeypatch.context() as patch:
        if local:
            (write_lerobot(tmp_path / "lerobot" / REPO, "v2.1") / "data/chunk-000/episode_000001.parquet").unlink()
            patch.setenv("RLPIPE_OFFLINE", "1")
        first = fit(f"data.path={REPO}", "algo=bc", "train.steps=2", f"out={out}")
    recorded = yaml.safe_load((out / "config.yaml").read_text())["data"]
    assert (recorded["path"], recorded["revisions"]) == (REPO, [[REPO, "local" if local else commit]])
    hub.push_lerobot(lengths=(2, 2))
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    resumed = rlpipe.fit(f"resume={out}", f"data.path={REPO}", "train.steps=4")
    assert (resumed["steps"], resumed["dataset"]) == (4, first["dataset"])


@pytest.fixture
def minari_repo(hub, real, tmp_path):
    shutil.copytree(real(f"minari/{MINARI}/data"), tmp_path / "D4RL/door/human-v2/data", copy_function=shutil.copyfile)
    for name in ("namespace_metadata.json", "door/namespace_metadata.json", "door/human-v20/data/metadata.json"):
        (tmp_path / "D4RL" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "D4RL" / name).write_text(json.dumps({"description": name}))
    return tmp_path / "D4RL"


@pytest.mark.heavy
def test_a_minari_id_is_downloaded_to_where_minari_finds_it(hub, minari_repo, minari, tmp_path):
    hub.push("farama-minari/D4RL", minari_repo)
    assert len(rlpipe.load(MINARI)) == minari.load_dataset(MINARI).total_steps == 6729
    assert minari.namespace.list_local_namespaces() == ["D4RL", "D4RL/door"]
    assert not [name for name in hub.fetched if "v20" in name]
    requests = hub.requests
    assert (len(rlpipe.load(MINARI)), hub.requests) == (6729, requests)
    for name in ("main_data.hdf5", "metadata.json"):  # as after an interrupted download
        (tmp_path / "minari" / MINARI / "data" / name).unlink()
        hub.fetched.clear()
        assert "env_spec" in rlpipe.load(MINARI).metadata
        assert hub.fetched == [f"door/human-v2/data/{name}"]
    with pytest.raises(rlpipe.DataError, match="farama-minari/D4RL has no folder door/human-v9"):
        rlpipe.load("D4RL/door/human-v9")


@pytest.mark.heavy
def test_minari_ids_take_a_revision_and_minaris_own_remote(hub, minari_repo, monkeypatch):
    commit = hub.push("mine/doors", minari_repo / "door", "first")
    monkeypatch.setenv("MINARI_REMOTE", "hf://mine")
    assert rlpipe.load("doors/human-v2@first").metadata["revision"] == commit
    monkeypatch.setenv("MINARI_REMOTE", "gcp://bucket")
    with pytest.raises(rlpipe.DataError, match="MINARI_REMOTE is gcp://bucket"):
        rlpipe.load(MINARI)
