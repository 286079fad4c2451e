import pytest

import rlpipe
from helpers import summary


class Countdown(rlpipe.Hook):
    every = 2

    def measure(self, trainer):
        return {"mine/left": 10 - trainer.step}


@pytest.mark.parametrize(("bound", "steps"), [("at_most=5", 6), ("at_least=8", 2), ("at_least=9", 20)])
def test_any_logged_metric_can_stop_a_run(train, bound, steps):
    folder = train("stop.metric=mine.left", f"stop.{bound}", hooks=[Countdown()])
    assert (summary(folder)["steps"], "stopped_by" in summary(folder)) == (steps, steps < 20)


def test_mistakes_are_named(train, caplog):
    with pytest.raises(rlpipe.RlpipeError, match=r"needs stop\.at_least or stop\.at_most"):
        train("stop.metric=loss_actor")
    train("stop.metric=mine/lft", "stop.at_most=0", hooks=[Countdown()])
    assert caplog.text.count("unknown metric 'mine.lft'. Nearest: mine.left") == 1
