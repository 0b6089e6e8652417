"""Figures in one style, drawn without a display and saved whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

BLUE, ORANGE, GREY = "#1f6fb4", "#e8710a", "#7a7a7a"
STYLE = {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}


@contextmanager
def picture(path: Path, *, inches: tuple[float, float]) -> Iterator[Any]:
    """A Matplotlib figure that is saved to `path` when the block ends."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with rc_context(STYLE):
            figure = Figure(figsize=inches, layout="constrained")
            yield figure
            figure.savefig(partial, format="png", dpi=110)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
