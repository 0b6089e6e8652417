"""The built-in engine's kernels: the fewest core ops that do the job, applied directly.

Eagerly each op costs a record, and compiled they fuse, so no op here is special to `nn`.
"""

import math
from typing import Any

import numpy as np

from gradvalve.autodiff.dtypes import INDEX
from gradvalve.autodiff.numpy_api import operands
from gradvalve.autodiff.ops import elementwise, indexing, reductions, valves
from gradvalve.autodiff.ops.layout import reshaped
from gradvalve.engines.functional import Functional
from gradvalve.engines.numpy import ENGINE
from gradvalve.typing import Array


class _NumpyFunctional(Functional):
    def operand(self, leaf: Array) -> Array:
        return operands.operand(leaf)

    def detached(self, x: Array) -> Array:
        return valves.stop_gradient(x)

    def index_dtype(self) -> Any:
        return INDEX

    def relu(self, x: Array) -> Array:
        return elementwise.relu(x)

    def sigmoid(self, x: Array) -> Array:
        return elementwise.sigmoid(x)

    def softplus(self, x: Array) -> Array:
        return elementwise.softplus(x)

    def gelu(self, x: Array) -> Array:
        return x * (0.5 + 0.5 * elementwise.erf(x * math.sqrt(0.5)))

    def softmax(self, x: Array, axis: int) -> Array:
        exponentials = elementwise.exp(_less_largest(x, axis))
        return elementwise.divide(exponentials, reductions.sum_(exponentials, axes=(axis,)))

    def log_softmax(self, x: Array, axis: int) -> Array:
        shifted = _less_largest(x, axis)
        total = reductions.sum_(elementwise.exp(shifted), axes=(axis,))
        return elementwise.subtract(shifted, elementwise.log(total))

    def expectation(
        self, shares: Array, logarithms: Array, axis: int | None, scale: float
    ) -> Array:
        axes = tuple(range(len(shares.shape))) if axis is None else (axis,)
        remaining = tuple(size for place, size in enumerate(shares.shape) if place not in axes)
        # `chain` would turn a NaN share into 0 against a logarithm of 0, but only there.
        with np.errstate(invalid="ignore"):
            total = reductions.sum_(elementwise.chain(shares, logarithms), axes=axes)
        return elementwise.multiply(reshaped(total, remaining), total.dtype.type(scale))

    def look_up(self, table: Array, ids: Array, *, sparse: bool) -> Array:
        return (indexing.gather_rows if sparse else indexing.gather)(table, ids)

    def set_rows(self, dense: Array, indices: Array, values: Array) -> Array:
        return indexing.scatter_set(dense, values, self.cast(indices, INDEX))


def _less_largest(x: Array, axis: int) -> Array:
    """A shift changes no softmax, so its derivative need not be taken."""
    return elementwise.subtract(x, reductions.max_(valves.stop_gradient(x), axes=(axis,)))


FUNCTIONAL = _NumpyFunctional(ENGINE)
