"""Data sets by their id, from a hub on the loopback address."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

import rlpipe
from helpers import column
from recordings import write_lerobot

REPO, COMMIT = "lerobot/pusht", "a" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    root = write_lerobot(tmp_path / "original", "v2.1")
    files = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    tags, fetched = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}, []
    listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": tags[name]} for name in files]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            if REPO not in path:
                return self.send_error(404)
            if name := path.partition(f"/resolve/{COMMIT}/")[2]:
                body = files[name]
                fetched.append(name)
            else:
                body = json.dumps(listing if "/tree/" in path else {"id": REPO, "sha": COMMIT}).encode()
            self.send_response(200)
            for header in {"Content-Length": len(body), "ETag": tags.get(name), "X-Repo-Commit": COMMIT}.items():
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
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("RLPIPE_OFFLINE")  # only now that the client leads nowhere else
        yield SimpleNamespace(fetched=fetched, snapshot=tmp_path / "cache/datasets--lerobot--pusht/snapshots" / COMMIT)
        server.shutdown()


@pytest.mark.heavy
def test_a_set_is_downloaded_once_and_then_loads_offline_even_in_part(hub, monkeypatch, caplog):
    assert column(rlpipe.load(REPO)[:], "next", "reward") == list(range(1, 13))
    hub.fetched.clear()
    assert len(rlpipe.load("pusht")) == 12
    monkeypatch.setenv("RLPIPE_OFFLINE", "1")
    (hub.snapshot / "data/chunk-000/episode_000001.parquet").unlink()
    assert len(rlpipe.load(REPO)) == 9
    assert "Missing episodes: 1" in caplog.text
    assert hub.fetched == []


def test_a_set_that_cannot_be_had_is_named_with_its_address(hub, monkeypatch):
    with pytest.raises(rlpipe.DataError, match=r"download failed.*huggingface.co/datasets/someone/absent"):
        rlpipe.load("someone/absent")
    monkeypatch.setenv("RLPIPE_OFFLINE", "1")
    with pytest.raises(rlpipe.DataError, match="RLPIPE_OFFLINE forbids downloads"):
        rlpipe.load(REPO)
    assert hub.fetched == []


def test_lerobots_own_copy_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path))
    write_lerobot(tmp_path / REPO, "v3.0")
    assert len(rlpipe.load(REPO)) == 12
