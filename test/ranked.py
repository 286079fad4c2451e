"""What the tests of several ranks run on each of them."""

import logging
import os
import signal
from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch

import helpers
import rlpipe

RANK = "RANK"


class Noiseless(rlpipe.Hook):
    """Makes every row's noise the same, whichever process draws it."""

    def on_start(self, trainer):
        constants = {
            "randn": lambda *shape, **options: torch.ones(*shape, **options) * 0.3,
            "randn_like": lambda like: torch.full_like(like, 0.3),
            "rand": lambda *shape, **options: torch.ones(*shape, **options) * 0.6,
            "randint": lambda high, shape, **options: torch.full(shape, high // 2, **options),
        }
        self.patches = ExitStack()
        for name, constant in constants.items():
            self.patches.enter_context(mock.patch.object(torch, name, partial(_draw, getattr(torch, name), constant)))

    def on_end(self, trainer):
        self.patches.close()


def _draw(real, constant, *args, **options):
    """A sampler has a generator of its own, and stays as it is."""
    return (real if "generator" in options else constant)(*args, **options)


class KeepWeights(rlpipe.Hook):
    def __init__(self, path):
        self.path = path

    def on_end(self, trainer):
        torch.save([tensor.detach() for tensor in trainer.updater.tensors()], f"{self.path}.{trainer.rank}")


class SignalInsideUpdate(rlpipe.Hook):
    """Signals rank 1 between an update's forward pass and its exchange."""

    def __init__(self, step, number):
        self.step, self.number = step, number

    def on_start(self, trainer):
        self.trainer = trainer

    def after_forward(self, stage, losses):
        if (self.trainer.rank, self.trainer.step, stage) == (1, self.step, "actor_loss"):
            os.kill(os.getpid(), self.number)


class FailInsideUpdate(rlpipe.Hook):
    """Raises as a faulty loss would: on both ranks with the seed 7, and on rank 1 alone with the seed 8."""

    def on_start(self, trainer):
        self.fails = trainer.seed == 7 or (trainer.seed, trainer.rank) == (8, 1)

    def after_forward(self, stage, losses):
        if self.fails:
            raise RuntimeError("the loss's own fault")


def fit_each(runs, hooks=()):
    """`runs` maps folders to overrides, in which RANK stands for the rank. Errors are printed."""
    logging.basicConfig(level=logging.INFO)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for out, overrides in runs.items():
        own = [override.replace(RANK, os.environ["RANK"]) for override in overrides]
        fit = rlpipe.fit if own[0].startswith("resume=") else helpers.fit
        try:
            with helpers.without_pictures():
                summary = fit(*own, f"out={out}", hooks=[KeepWeights(out), *hooks])
            print(out.name, summary["steps"], summary["compiled"])
        except (rlpipe.RlpipeError, RuntimeError) as error:
            print(out.name, type(error).__name__, error)
