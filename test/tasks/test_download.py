"""Downloads, from a server on the loopback address."""

import hashlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

import rlpipe
from helpers import arrays, fit, point_data, summary, write
from rlpipe.tasks import TASKS, download
from rlpipe.tasks.checksums import CHECKSUMS, Checksum

NAME, FILE = "kitchen-mixed-v0", "data.hdf5"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Serves a file; the first part of the path says how. `offer` points the task at some of those ways."""
    content, requests = write(tmp_path / "original.hdf5", point_data()).read_bytes(), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(way := self.path.split("/")[1])
            if way == "forbidden":
                return self.send_error(403)
            if way in ("silent", "slow"):
                time.sleep(1 if way == "silent" else 0.3)
            if way == "silent":
                return None
            bodies = {"cut": content[:5000], "cut-unannounced": content[:5000], "page": b"<html>Sign in</html>"}
            body = bodies.get(way, content[:-1] + b"\xff" if way == "altered" else content)
            self.send_response(200)
            if way != "cut-unannounced":
                self.send_header("Content-Length", str(len(content if way == "cut" else body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    def offer(*ways, checksum=False):
        urls = tuple(f"http://127.0.0.1:{server.server_port}/{way}/{FILE}" for way in ways)
        monkeypatch.setitem(TASKS, NAME, replace(TASKS[NAME], urls=urls))
        if checksum:
            monkeypatch.setitem(CHECKSUMS, FILE, Checksum(len(content), hashlib.sha256(content).hexdigest()))
        monkeypatch.delenv("RLPIPE_OFFLINE")  # only now that the task leads nowhere else

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path / "cache"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(offer=offer, requests=requests, content=content, target=tmp_path / "cache" / FILE)
        server.shutdown()


def test_a_file_is_downloaded_once_with_progress(host, capsys):
    host.offer("good", checksum=True)
    assert len(rlpipe.load(NAME)) == len(rlpipe.load(NAME)) == 2000
    assert host.requests == ["good"]
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("way", ["forbidden", "cut", "cut-unannounced", "page", "silent", "altered"])
def test_the_mirror_is_tried(host, way, monkeypatch):
    if way == "silent":
        monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.5)
    host.offer(way, "good", checksum=way == "altered")
    rlpipe.load(NAME)
    assert host.requests == [way, "good"]
    assert host.target.read_bytes() == host.content


def test_a_failure_names_every_cause_and_leaves_no_file(host):
    host.offer("forbidden", "cut", "altered", checksum=True)
    with pytest.raises(rlpipe.DataError, match=r"(?s)403.*cut after 5,000.*checksum.*put it in .*cache"):
        rlpipe.load(NAME)
    assert [path.name for path in host.target.parent.iterdir() if path.suffix != ".lock"] == []


def test_two_runs_at_once_share_one_download(host):
    host.offer("slow")
    with ThreadPoolExecutor(2) as pool:
        assert [len(buffer) for buffer in pool.map(rlpipe.load, [NAME, NAME])] == [2000, 2000]
    assert host.requests == ["slow"]


def test_offline_names_the_file_its_address_and_its_place(host, monkeypatch):
    host.offer("good")
    monkeypatch.setenv("RLPIPE_OFFLINE", "1")
    with pytest.raises(rlpipe.DataError) as error:
        rlpipe.load(NAME)
    assert all(part in str(error.value) for part in (FILE, TASKS[NAME].urls[0], str(host.target.parent)))
    assert host.requests == []


def test_only_a_file_that_matches_its_checksum_is_official(host, tmp_path):
    host.offer("good", checksum=True)
    fit(f"task={NAME}", f"out={tmp_path / 'official'}")
    assert summary(tmp_path / "official")["dataset"]["official"] is True
    host.target.write_bytes(host.content + b"\x00")
    fit(f"task={NAME}", f"out={tmp_path / 'altered'}")
    assert summary(tmp_path / "altered")["dataset"]["official"] is False


def test_d4rls_own_cache_is_used_with_a_warning_for_an_unofficial_file(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("D4RL_DATASET_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path / ".d4rl/datasets/hopper_medium-v2.hdf5", arrays(range(3)))
    assert len(rlpipe.load("hopper-medium-v2")) == 3
    assert "not the official file" in caplog.text
