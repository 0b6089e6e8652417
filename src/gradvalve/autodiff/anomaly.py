"""Watching the sweeps on one thread for the first gradient that is not finite."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from gradvalve.autodiff.batch import BatchTrace
from gradvalve.autodiff.checks import require
from gradvalve.autodiff.record import Record, Rows
from gradvalve.autodiff.tensor import known_contents
from gradvalve.autodiff.trace import Trace, open_traces
from gradvalve.locations import Origin, anomaly, bad_head, user_location
from gradvalve.typing import Array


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


def note_line(record: Record, operands: Iterable[Array], out: Array | list[Array]) -> None:
    """Note the user's line on `record` and, if its result is not finite, where that began.

    The first bad gradient appears near the loss, which may be far from the line that is at fault.
    """
    record.location = user_location()
    record.origin = None
    if _holds_non_finite(out if isinstance(out, list) else [out]):
        own = Origin(record.op.name, record.location, _holds_non_finite(operands))
        record.origin = _origin_of_operands(record) or own


def _holds_non_finite(arrays: Iterable[Array]) -> bool:
    """False under `vmap` and `jit`, where the contents are not known."""
    known = map(known_contents, arrays)
    return any(each is not None and not np.all(np.isfinite(each)) for each in known)


def _origin_of_operands(record: Record) -> Origin | None:
    for parent in record.parents or ():
        if parent is None:
            continue
        # An output of a custom function has no line of its own: its call has.
        origin: Origin | None = getattr(parent, "origin", None)
        if origin is None and not hasattr(parent, "location") and parent.parents:
            origin = getattr(parent.parents[0], "origin", None)
        if origin is not None:
            return origin
    return None


def require_finite(total: Any, source: Record | None) -> None:
    """Raise unless `total`, which the op of `source` or else a head has added to, is finite."""
    if isinstance(total, dict) or total is None:
        return
    is_finite: Any = np.all(np.isfinite(total.pieces[-1][1] if isinstance(total, Rows) else total))
    # Under `vmap`, one example is enough.
    while isinstance(getattr(is_finite, "owner", None), BatchTrace):
        is_finite = np.all(is_finite.value)
    if source is None:
        error = bad_head()
    else:
        # `chain` applies a partial derivative, and is no name that a user would know.
        name = "a derivative" if source.op.name == "chain" else source.op.name
        error = anomaly(name, getattr(source, "location", None), _origin_of_operands(source))
    require(is_finite, type(error), str(error))
