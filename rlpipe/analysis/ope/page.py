"""Render an evaluation as one web page."""

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from rlpipe.analysis.ope import summary
from rlpipe.analysis.ope.departures import groups
from rlpipe.analysis.ope.evaluation import Evaluation
from rlpipe.analysis.ope.sources import Evidence
from rlpipe.analysis.web import embedded_figure, render

_LOGGED, _POLICY, _BEST = "#7b828a", "C0", "C2"
_LONGEST_LABEL, _MOST_BARS, _MOST_HISTOGRAMS = 36, 15, 6


def as_html(evaluation: Evaluation) -> str:
    evidence = evaluation.evidence
    with rc_context({"text.parse_math": False}):
        policies = [
            (candidate, _actions_chart(evidence, actions), groups(evidence, actions, found.unsupported))
            for candidate, found, actions in evaluation.policies
        ]
        chart = _values_chart(evaluation)
    parts = (summary.heading, summary.verdict, summary.table, summary.notes, summary.warnings)
    texts = {part.__name__: part(evaluation) for part in parts}
    return render("ope.html.jinja", chart=chart, policies=policies, discrete=bool(evidence.logs.action_count), **texts)


def _values_chart(evaluation: Evaluation) -> str:
    logged, best = evaluation.logged, evaluation.best
    rows = [(summary.LOGGED, logged, _LOGGED)]
    rows += [(name, each.estimate, _BEST if each is best else _POLICY) for name, each in summary.named(evaluation)]
    figure = Figure(figsize=(7.2, 0.9 + 0.36 * len(rows)), layout="constrained")
    axes = figure.add_subplot()
    axes.axvspan(logged.low, logged.high, color=_LOGGED, alpha=0.15, linewidth=0)
    for place, (_, found, color) in enumerate(rows):
        axes.hlines(place, found.low, found.high, color=color, linewidth=2)
        axes.plot(found.value, place, "o", color=color, markerfacecolor="white" if found.warnings else color)
    axes.set_yticks(range(len(rows)), [_short(name) for name, _, _ in rows])
    axes.set(xlabel="discounted return per episode", ylim=(len(rows) - 0.5, -0.5))
    axes.locator_params(axis="x", nbins=6)
    axes.grid(axis="x", alpha=0.3)
    return embedded_figure(figure)


def _actions_chart(evidence: Evidence, actions: np.ndarray) -> str:
    logs, names = evidence.logs, evidence.action_names
    sides = {"logs": (logs.actions, _LOGGED), "policy": (actions, _POLICY)}
    figure = Figure(figsize=(5.6, 3.2), layout="constrained")
    if logs.action_count:
        shares = np.array([np.bincount(each, minlength=logs.action_count) / len(each) for each, _ in sides.values()])
        shown = np.sort(np.argsort(-shares.max(0), kind="stable")[:_MOST_BARS])
        axes = figure.add_subplot()
        for offset, own, (label, (_, color)) in zip((-0.2, 0.2), shares, sides.items(), strict=True):
            axes.barh(np.arange(len(shown)) + offset, own[shown], 0.4, color=color, label=label)
        axes.set_yticks(range(len(shown)), [_short(names[each]) for each in shown])
        axes.set(xlabel="share of rows", ylabel="action" if len(shown) == len(names) else "most common actions")
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.invert_yaxis()
    else:
        count = min(len(names), _MOST_HISTOGRAMS)
        for place in range(count):
            axes = figure.add_subplot(1 + (count > 3), min(count, 3), place + 1, yticks=[])
            bins = np.histogram_bin_edges([each[:, place] for each, _ in sides.values()], 30).tolist()
            for label, (each, color) in sides.items():
                axes.hist(each[:, place], bins, color=color, alpha=0.6, label=label)
            axes.set_xlabel(_short(names[place]))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return embedded_figure(figure)


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_LABEL else f"…{name[-_LONGEST_LABEL:]}"
