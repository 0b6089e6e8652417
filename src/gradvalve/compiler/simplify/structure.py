"""Rewrites of layout ops, reductions and matrix products."""

import math

import numpy as np

from gradvalve.autodiff.dtypes import INDEX
from gradvalve.compiler.simplify.terms import Rule, Term, Terms
from gradvalve.typing import Shape

Axes = tuple[int, ...]

# The numbers of a longer axis are not worth keeping as a constant.
_LONGEST_NUMBERED_AXIS = 1 << 17


def _repeated_scalar(terms: Terms, x: Term) -> Term | None:
    """The one element that `x` repeats: however that is rearranged, it stays a broadcast."""
    if x.op == "broadcast_to" and x.inputs[0].size == 1:
        return terms.reshape(x.inputs[0], ())
    return None


def _reshape(terms: Terms, x: Term, shape: Shape) -> Term | None:
    if x.shape == shape:
        return x
    if x.op == "reshape":
        return terms.reshape(x.inputs[0], shape)
    if x.op == "broadcast_to" and x.inputs[0].size > 1:
        source = x.inputs[0]
        if [n for n in x.shape if n != 1] == [n for n in shape if n != 1]:
            padded = (1,) * (len(x.shape) - len(source.shape)) + source.shape
            lengths = iter(own for own, full in zip(padded, x.shape, strict=True) if full != 1)
            return terms.reshape(source, tuple(1 if n == 1 else next(lengths) for n in shape))
    return _repeated_scalar(terms, x)


def _broadcast_to(terms: Terms, x: Term, shape: Shape) -> Term | None:
    return x.unbroadcast() if x.shape == shape or x.op == "broadcast_to" else None


def _transpose(terms: Terms, x: Term, axes: Axes) -> Term | None:
    moved = [axis for axis in axes if x.shape[axis] != 1]
    if moved == sorted(moved):
        return terms.reshape(x, tuple(x.shape[axis] for axis in axes))
    if x.op == "transpose":
        return terms.apply("transpose", x.inputs[0], axes=tuple(x.params["axes"][a] for a in axes))
    return _repeated_scalar(terms, x)


def _slice(terms: Terms, x: Term, ranges: tuple[range, ...]) -> Term | None:
    return x if ranges == tuple(map(range, x.shape)) else _repeated_scalar(terms, x)


def _unslice(terms: Terms, x: Term, ranges: tuple[range, ...], shape: Shape) -> Term | None:
    return x if ranges == tuple(map(range, shape)) else None


def _extreme(terms: Terms, x: Term, axes: Axes) -> Term | None:
    return x if all(x.shape[axis] == 1 for axis in axes) else None


def _sum(terms: Terms, x: Term, axes: Axes) -> Term | None:
    if x.size == 0:
        return terms.constant(0, x.dtype)
    rank = len(x.shape)
    stack = x.shape[:-2]
    stacked = [axis for axis in range(rank - 2) if stack[axis] != 1]
    is_stack_of_products = x.op == "matmul" and all(m.shape[:-2] == stack for m in x.inputs)
    if is_stack_of_products and stacked and stacked == [a for a in axes if x.shape[a] != 1]:
        # The sum of a stack of products is one deeper product, and needs no stack of results.
        left, right = x.inputs
        depth = math.prod(right.shape[:-1])
        left = terms.reshape(_swapped(terms, left), (depth, x.shape[-2]))
        right = terms.reshape(right, (depth, x.shape[-1]))
        return terms.apply("matmul", _swapped(terms, left), right)
    return _extreme(terms, x, axes)


def _place_of(extreme: str) -> Rule:
    def rewrite(terms: Terms, x: Term, axis: int) -> Term | None:
        """The least index that holds the extreme or a NaN: two reductions, which vectorise."""
        length, narrow = x.shape[axis], np.dtype(np.int32)
        if not 0 < length <= _LONGEST_NUMBERED_AXIS:
            return None
        found = terms.apply("equal", x, terms.apply(extreme, x, axes=(axis,)))
        found = terms.apply("logical_or", found, terms.apply("isnan", x))
        trailing = (1,) * (len(x.shape) - axis - 1)
        numbers = terms.constant(np.arange(length).reshape(length, *trailing), narrow)
        places = terms.apply("where", found, numbers, terms.constant(length, narrow))
        return terms.apply("astype", terms.apply("min", places, axes=(axis,)), dtype=INDEX)

    return rewrite


def _swapped(terms: Terms, x: Term) -> Term:
    rank = len(x.shape)
    return terms.apply("transpose", x, axes=(*range(rank - 2), rank - 1, rank - 2))


def _times_column(terms: Terms, matrix: Term, column: Term) -> Term:
    """A product with one column, as a fused loop that reads the matrix in the order of memory."""
    rank = len(matrix.shape)
    if matrix.op == "transpose":
        products = terms.apply("multiply", _swapped(terms, matrix), column)
        return _swapped(terms, terms.apply("sum", products, axes=(rank - 2,)))
    products = terms.apply("multiply", matrix, _swapped(terms, column))
    return terms.apply("sum", products, axes=(rank - 1,))


def _matmul(terms: Terms, left: Term, right: Term) -> Term | None:
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    if left.size == 0 or right.size == 0:
        return terms.constant(0, left.dtype)
    if depth == 1:
        return terms.apply("multiply", left, right)
    if len(left.shape) > 2 and right.size == depth * columns:
        tall = terms.reshape(left, (left.size // depth, depth))
        product = terms.apply("matmul", tall, terms.reshape(right, (depth, columns)))
        return terms.reshape(product, (*left.shape[:-1], columns))
    if columns == 1:
        return _times_column(terms, left, right)
    if rows == 1:
        return _swapped(terms, _times_column(terms, _swapped(terms, right), _swapped(terms, left)))
    return None


RULES: dict[str, Rule] = {
    "reshape": _reshape,
    "broadcast_to": _broadcast_to,
    "transpose": _transpose,
    "slice": _slice,
    "unslice": _unslice,
    "sum": _sum,
    "max": _extreme,
    "min": _extreme,
    "argmax": _place_of("max"),
    "argmin": _place_of("min"),
    "matmul": _matmul,
}
