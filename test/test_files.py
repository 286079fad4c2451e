"""Writes that are stopped by a signal."""

import contextlib
import signal
import threading
import weakref

import pytest

from rlpipe.files import atomic, new_output, stoppable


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
