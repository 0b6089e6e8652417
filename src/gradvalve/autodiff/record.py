"""What the reverse trace remembers of an op, and the forms that a gradient takes in a sweep."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradvalve.autodiff.dtypes import DType
from gradvalve.autodiff.op import Params
from gradvalve.locations import Location, Origin
from gradvalve.typing import Array, Shape

_ranks = itertools.count(0, -1)


class Record:
    """One application of an op. It hangs from its output, so a dropped branch is freed at once.

    `parents` has the record of each traced operand and None for each constant. It is None itself
    once a sweep has freed the record. A leaf has no op. `rank` falls with time, so the lowest rank
    comes first in a sweep.
    """

    __slots__ = ("dtype", "kept", "location", "op", "origin", "params", "parents", "rank", "shape")

    location: Location | None
    """Set only under `detect_anomaly`."""
    origin: Origin | None
    """Likewise: where the NaN or infinity in this op's result began, if it holds one."""

    def __init__(
        self,
        op: Any,
        params: Params,
        parents: Sequence["Record | None"] | None,
        kept: Any,
        shape: Shape,
        dtype: DType,
    ) -> None:
        self.op = op
        self.params = params
        self.parents = parents
        self.kept = kept
        self.shape = shape
        self.dtype = dtype
        self.rank = next(_ranks)


def leaf(value: Array) -> Record:
    """The record of an input."""
    return Record(None, {}, (), None, value.shape, value.dtype)


class Rows:
    """A gradient that is zero but for some rows: pieces of `(indices, values)`, to be summed."""

    __slots__ = ("pieces",)

    def __init__(self, pieces: list[tuple[Array, Array]]) -> None:
        self.pieces = pieces

    def joined(self) -> tuple[Array, Array]:
        """All the indices, and all the values."""
        if len(self.pieces) == 1:
            return self.pieces[0]
        indices, values = zip(*self.pieces, strict=True)
        return np.concatenate(indices), np.concatenate(values)


class Heads(dict[int, Array]):
    """The gradients of a custom function's outputs, by position."""
