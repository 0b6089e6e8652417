"""Watching the sweeps on one thread for the first gradient that is not finite."""

from typing import Any, Self

import numpy as np

from gradvalve.autodiff.batch import BatchTrace
from gradvalve.autodiff.checks import require
from gradvalve.autodiff.record import Record, Rows
from gradvalve.autodiff.trace import Trace, open_traces
from gradvalve.locations import anomaly, bad_head


class AnomalyWatch(Trace):
    """Owns no tensor. As an open trace, it makes compiled functions run their Python bodies."""

    name = "detect_anomaly"
    holds_values = False

    def __enter__(self) -> Self:
        for trace in open_traces():
            trace.notes_lines = True
        return super().__enter__()


def is_watching() -> bool:
    """Whether an `AnomalyWatch` is open on this thread."""
    return any(type(trace) is AnomalyWatch for trace in open_traces())


def require_finite(total: Any, source: Record | None) -> None:
    """Raise unless `total`, which the op of `source` or else a head has added to, is finite."""
    if isinstance(total, dict) or total is None:
        return
    is_finite: Any = np.all(np.isfinite(total.pieces[-1][1] if isinstance(total, Rows) else total))
    # Under `vmap`, one example is enough.
    while isinstance(getattr(is_finite, "owner", None), BatchTrace):
        is_finite = np.all(is_finite.value)
    error = (
        bad_head() if source is None else anomaly(source.op.name, getattr(source, "location", None))
    )
    require(is_finite, type(error), str(error))
