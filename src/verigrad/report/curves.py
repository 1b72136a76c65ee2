"""The training curves, each as an image."""

import base64
import io
import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from verigrad.config.schema import Pipeline
from verigrad.control.scores import ATTACKS
from verigrad.control.view import LABELS
from verigrad.text.settings import TextPipeline
from verigrad.types import Row


class _Curve(NamedTuple):
    title: str
    caption: str
    # Legend labels, by column of the metrics table.
    series: dict[str, str]
    is_share: bool = False


class Plot(NamedTuple):
    title: str
    caption: str
    data_url: str


_CURVES = (
    _Curve(
        "Accuracy",
        "Training answers are sampled, and validation answers are greedy.",
        {"accuracy": "training", "validation_accuracy": "validation"},
        is_share=True,
    ),
    _Curve("Reward", "The verifier's mean reward, before any punishment for length.", {"mean_reward": ""}),
    _Curve(
        "Groups with signal",
        "Those that have something to teach, such as both better and worse answers.",
        {"signal_share": ""},
        is_share=True,
    ),
    _Curve("Entropy", "Nats per sampled token. Near zero, the model has stopped exploring.", {"entropy": ""}),
    _Curve("Length", "Mean tokens in an answer.", {"mean_length": ""}),
    _Curve(
        "Format",
        "Training answers that the verifier could read, and those that hit the length limit.",
        {"well_formed": "well-formed", "cut_off": "cut off"},
        is_share=True,
    ),
)
_LEVEL = _Curve("Level", "The mean level of the training tasks, which the curriculum raises.", {"mean_level": ""})
# Each is drawn only for a run that has its columns.
_OF_ALGORITHMS = (
    _Curve(
        "Teacher coverage",
        "Answers whose teacher had a solution or feedback to go by.",
        {"teacher_coverage": ""},
        is_share=True,
    ),
    _Curve("Distillation loss", "How far the student is from its teacher.", {"distill_loss": ""}),
    _Curve("Value loss", "It falls as the critic learns to foresee the reward.", {"value_loss": ""}),
    _Curve(
        "Pairs in order",
        "Pairs whose chosen answer has gained on the rejected one.",
        {"pair_accuracy": ""},
        is_share=True,
    ),
    _Curve("Supervised loss", "Nats per token of the given answers.", {"supervised_loss": ""}),
    _Curve("Attack radius", "How far the training attack may move each value.", {"sa_ppo/current_epsilon": ""}),
    _Curve("Robust KL", "How much the training attack changes the policy.", {"sa_ppo/kl_divergence": ""}),
)
_OF_CONTROL = (
    _Curve(
        "Return",
        "Training actions are sampled, and validation takes the likeliest.",
        {"mean_reward": "training", "validation_return": "validation", "validation_worst_return": "worst attack"},
    ),
    _Curve("Robustness", "On validation, the worst attacked return over the clean one.", {"eval/robustness": ""}),
    _Curve("Length", "Mean steps in a training episode.", {"mean_length": ""}),
    _Curve("Entropy", "Nats a step. It falls as the policy grows sure of its actions.", {"entropy": ""}),
    _Curve("Clipped steps", "Those whose probability moved past the clip.", {"clip_fraction": ""}, is_share=True),
)
_COLOURS = ("#2563a8", "#c2570c", "#15703a")
Format = Literal["svg", "png"]


def draw_curves(metrics: Sequence[Row], config: Pipeline, kind: Format = "svg") -> list[Plot]:
    known = {column for row in metrics for column, value in row.items() if value is not None}
    own = [*_CURVES, *([_LEVEL] * config.curriculum.enabled)] if isinstance(config, TextPipeline) else _OF_CONTROL
    curves = [curve for curve in (*own, *_OF_ALGORITHMS) if curve is own[0] or known & curve.series.keys()]
    return [Plot(curve.title, curve.caption, _draw(curve, metrics, kind)) for curve in curves]


def draw_by_radius(summary: dict[str, Any], kind: Format = "svg") -> Plot:
    axes, points = Figure(figsize=(6, 3.2), layout="constrained").subplots(), summary["final"]["by_radius"]
    for attack, colour, marker in zip(ATTACKS, _COLOURS, "os^", strict=True):
        radii, returns = ([point[key] for point in points] for key in ("radius", attack))
        axes.plot(radii, returns, marker=marker, color=colour, label=LABELS[attack])
    axes.axhline(summary["baseline"]["returns"]["clean"], color="#9ca3af", ls=":", label="Untrained, clean")
    axes.legend(frameon=False)
    axes.set(xlabel="radius", ylabel="return")
    return Plot("Return against radius", "The last policy's mean on the hold-out episodes.", as_url(axes, kind))


def _draw(curve: _Curve, metrics: Sequence[Row], kind: str) -> str:
    axes = Figure(figsize=(4.2, 2.6), layout="constrained").subplots()
    for (column, label), colour in zip(curve.series.items(), _COLOURS, strict=False):
        rows = [row for row in metrics if row.get(column) is not None]
        marker = "o" if len(rows) <= 60 else ""
        axes.plot([r["round"] for r in rows], [r[column] for r in rows], marker=marker, ms=3, color=colour, label=label)
    for before, row in itertools.pairwise(metrics[1:]):
        if row.get("phase") != before.get("phase"):
            axes.axvline(before["round"] + 0.5, color="#9ca3af", ls=":")
    if curve.is_share:
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif axes.dataLim.ymin >= 0 and "mean_reward" not in curve.series:
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    if len(curve.series) > 1:
        axes.legend(frameon=False)
    axes.set_xlabel("round")
    axes.set_xlim(-0.3, metrics[-1]["round"] + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True, steps=[1, 2, 5, 10]))
    return as_url(axes, kind)


def as_url(axes: Any, kind: str) -> str:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e5e7eb")
    image = io.BytesIO()
    # A fixed salt and no date, so that the same run gives the same bytes.
    with matplotlib.rc_context({"svg.hashsalt": "verigrad"}):
        axes.figure.savefig(image, format=kind, dpi=110, metadata={"Date": None})
    return f"data:image/{'svg+xml' if kind == 'svg' else kind};base64,{base64.b64encode(image.getvalue()).decode()}"
