"""Writes that are stopped by a signal, and locks."""

import contextlib
import errno
import fcntl
import signal
import threading
import weakref

import pytest

from rlpipe import RlpipeError, files
from rlpipe.files import atomic, new_output, stoppable
from rlpipe.runs.folder import locked


def in_a_callback(number):
    weakref.finalize(set(), signal.raise_signal, number)


def swallowed(number):
    with contextlib.suppress(BaseException):
        signal.raise_signal(number)


def as_another_error(number):
    swallowed(number)
    raise ValueError


@pytest.mark.parametrize("send", [signal.raise_signal, in_a_callback, swallowed, as_another_error])
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_leaves_no_file_wherever_it_arrives(tmp_path, send, number, status):
    handler, target = signal.getsignal(number), tmp_path / "out"
    with pytest.raises(SystemExit) as stop, stoppable(), new_output(target), atomic(target) as partial:
        partial.write_text("whole")
        send(number)
    assert (stop.value.code, list(tmp_path.iterdir()), signal.getsignal(number)) == (status, [], handler)
    with atomic(target) as partial:
        partial.write_text("whole")
    assert target.read_text() == "whole"


def test_a_dropped_signal_is_repeated_but_spares_the_clean_up():
    reached = []
    with pytest.raises(SystemExit), stoppable():
        try:
            in_a_callback(signal.SIGTERM)
            for _ in range(1000):
                threading.Event().wait(0.01)
            reached.append("end")
        finally:
            signal.raise_signal(signal.SIGINT)
            reached.append("clean-up")
    assert reached == ["clean-up"]


@pytest.mark.heavy
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_folder_is_still_locked_and_a_dead_runs_lock_expires(monkeypatch, tmp_path, number):
    def refuse(*_):
        raise OSError(number, "no flock")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(files, "LEASE_SECONDS", 0.5)
    with locked(tmp_path):
        left_behind = (tmp_path / ".lock.lease").read_text()
        with pytest.raises(RlpipeError, match="in use by another run"), locked(tmp_path):
            pass
    (tmp_path / ".lock.lease").write_text(left_behind)
    with locked(tmp_path), files.file_lock(tmp_path / "cache"), new_output(tmp_path / "out"):
        assert (tmp_path / ".lock.lease").read_text() != left_behind
    assert not list(tmp_path.glob("*.lease"))
