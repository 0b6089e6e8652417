"""The workloads' times as one picture, a panel each."""

import io
import math

from benchmarks.contenders import CONTENDERS, is_peer
from benchmarks.race import seconds
from benchmarks.report import milliseconds, number
from benchmarks.sections.speed import fastest_peer, lead

COLOURS = {"gradvalve": "#e8710a", "gradvalve-eager": "#f6c394"}
PEER, FASTEST_PEER = "#b8c4cf", "#1f6fb4"
# Bars are to scale, so one far slower contender would flatten the rest. It runs off the panel.
LONGEST_BAR = 5


def draw_panel(axes, name: str, figures: dict, labels: list[str]) -> None:
    times = {label: seconds(figures, label) for label in labels if seconds(figures, label)}
    rival = fastest_peer(figures)
    scale = max(times.get(label, 0) for label in (rival, "gradvalve"))
    edge = min(max(times.values(), default=1), LONGEST_BAR * scale or math.inf)
    for row, label in enumerate(labels):
        length = min(times.get(label, 0), edge)
        colour = FASTEST_PEER if label == rival else PEER if is_peer(label) else COLOURS[label]
        axes.barh(row, length, color=colour)
        cut = "» " if times.get(label, 0) > edge else ""
        axes.text(length, row, f" {cut}{milliseconds(figures, label)}", va="center", fontsize=9)
    title = f"{name}: {number(lead(figures))}×" if lead(figures) else name
    axes.set(title=title, xlim=(0, 1.4 * edge), xticks=[], ylim=(len(labels) - 0.4, -0.6))
    axes.set_yticks(range(len(labels)), [CONTENDERS[label].title for label in labels])
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.tick_params(length=0)


def chart(measured: dict) -> bytes:
    """The figures of the `speed` section as a PNG."""
    from matplotlib.figure import Figure

    labels = [label for label in CONTENDERS if any(label in row for row in measured.values())]
    columns = min(4, len(measured))
    rows = math.ceil(len(measured) / columns)
    figure = Figure(figsize=(max(8, 1.5 + 2.5 * columns), 0.7 + 2.1 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for axes, (name, figures) in zip(panels, measured.items(), strict=False):
        draw_panel(axes, name, figures, labels)
    for axes in panels[len(measured) :]:
        axes.set_axis_off()
    figure.suptitle(
        "Milliseconds a step; shorter is better, and » marks a bar cut short.\n"
        "The factor is the fastest peer's time (dark blue) over gradvalve jit's."
    )
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()
