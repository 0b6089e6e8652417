"""Matrix and tensor products."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradvalve.autodiff.dispatch import implements
from gradvalve.autodiff.numpy_api.operands import operand, promoted
from gradvalve.autodiff.ops import products
from gradvalve.autodiff.ops.elementwise import multiply
from gradvalve.autodiff.ops.layout import reshaped, transpose
from gradvalve.typing import Array


def _pair(a: Any, b: Any) -> list[Array]:
    x, y = operand(a), operand(b)
    return [x, y] if x.dtype is y.dtype else promoted(x, y)


@implements(np.matmul, np.linalg.matmul)
def matmul(a: Any, b: Any, /) -> Array:
    x, y = _pair(a, b)
    left, right = x.shape, y.shape
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise ValueError(f"matmul: shapes {left} and {right} do not share their inner length")
    if len(left) == len(right) == 2:
        return products.matmul(x, y)
    columns = right[-1:] if len(right) > 1 else ()
    if len(right) <= 2:
        # One tall product is faster than a stack of small ones, and its gradient needs no sum.
        x = reshaped(x, (math.prod(left[:-1]), left[-1]))
        y = reshaped(y, (right[0], math.prod(columns)))
        return reshaped(products.matmul(x, y), left[:-1] + columns)
    rank = max(len(left), len(right))
    x, y = (reshaped(each, (1,) * (rank - each.ndim) + each.shape) for each in (x, y))
    out = products.matmul(x, y)
    return out if len(left) > 1 else reshaped(out, out.shape[:-2] + columns)


def _as_matrix(x: Array, rows: tuple[int, ...], columns: tuple[int, ...]) -> Array:
    shape = tuple(math.prod(x.shape[axis] for axis in axes) for axes in (rows, columns))
    order = rows + columns
    return reshaped(x if order == tuple(range(x.ndim)) else transpose(x, axes=order), shape)


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    x, y = _pair(a, b)
    first, second = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    summed_x, summed_y = normalize_axis_tuple(first, x.ndim), normalize_axis_tuple(second, y.ndim)
    if [x.shape[axis] for axis in summed_x] != [y.shape[axis] for axis in summed_y]:
        raise ValueError(
            f"shapes {x.shape} and {y.shape} differ on the summed axes {summed_x} and {summed_y}"
        )
    kept_x = tuple(axis for axis in range(x.ndim) if axis not in summed_x)
    kept_y = tuple(axis for axis in range(y.ndim) if axis not in summed_y)
    out = products.matmul(_as_matrix(x, kept_x, summed_x), _as_matrix(y, summed_y, kept_y))
    return reshaped(out, (*(x.shape[i] for i in kept_x), *(y.shape[i] for i in kept_y)))


@implements(np.dot)
def dot(a: Any, b: Any) -> Array:
    x, y = _pair(a, b)
    if not x.shape or not y.shape:
        return multiply(x, y)
    return matmul(x, y) if y.ndim <= 2 else tensordot(x, y, (-1, -2))
