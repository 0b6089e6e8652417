"""Joining arrays."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradvalve.autodiff.dispatch import implements
from gradvalve.autodiff.numpy_api.operands import converted, operand, promoted
from gradvalve.autodiff.ops import layout
from gradvalve.typing import Array


def _parts(arrays: Any, dtype: Any, caller: str) -> list[Array]:
    parts = [operand(array) for array in arrays]
    if not parts:
        raise ValueError(f"need at least one array to {caller}")
    if dtype is not None:
        return [converted(part, np.dtype(dtype)) for part in parts]
    return parts if len({part.dtype for part in parts}) == 1 else promoted(*parts)


@implements(np.concatenate)
def concatenate(arrays: Any, /, axis: int | None = 0, *, dtype: Any = None) -> Array:
    parts = _parts(arrays, dtype, "concatenate")
    if axis is None:
        parts, axis = [layout.reshaped(part, (part.size,)) for part in parts], 0
    axis = normalize_axis_index(axis, parts[0].ndim)
    if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        shapes = sorted({part.shape for part in parts})
        raise ValueError(f"np.concatenate: shapes {shapes} may differ only on axis {axis}")
    return layout.concatenate(*parts, axis=axis)


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Array:
    parts = _parts(arrays, dtype, "stack")
    shapes = {part.shape for part in parts}
    if len(shapes) > 1:
        raise ValueError(f"np.stack: all arrays must have one shape, not {sorted(shapes)}")
    shape = shapes.pop()
    axis = normalize_axis_index(axis, len(shape) + 1)
    expanded = (*shape[:axis], 1, *shape[axis:])
    return layout.concatenate(*(layout.reshape(part, shape=expanded) for part in parts), axis=axis)
