"""A gradient that touches few rows of a table, held as those rows alone.

Repeated rows are merged without changing any shape, so all of it works in compiled code too.
"""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from gradvalve.containers import Container, register
from gradvalve.errors import StructureError
from gradvalve.typing import Array, Shape


class RowSparse:
    """An array of `shape` that is zero but for the rows `indices`, which hold `values`.

    Repeated indices add up. An index outside `range(shape[0])` raises `IndexError`.

    >>> import numpy as np
    >>> RowSparse(np.array([1, 1, 3]), np.array([1.0, 2.0, 4.0]), (4,)).to_dense()
    array([0., 3., 0., 4.])
    """

    __slots__ = ("indices", "shape", "values")

    # NumPy then leaves `dense + sparse` to `__radd__`.
    __array_ufunc__ = None

    # The engines stand on a higher floor, and set this when they are imported.
    _find_engine: Callable[[Sequence[Any], str], Any]

    indices: Array
    values: Array
    shape: Shape

    def __init__(self, indices: Array, values: Array, shape: Sequence[int]) -> None:
        engine = RowSparse._find_engine([indices, values], "RowSparse")
        xp = engine.namespace
        shape = tuple(operator.index(length) for length in shape)
        values = engine.read(values) if engine.is_array(values) else xp.asarray(values)
        if not engine.is_array(indices):
            indices = xp.asarray(indices) if len(indices) else xp.arange(0)
        if not engine.is_floating(values):
            values = values * 1.0
        if engine.is_floating(indices) or not xp.isdtype(indices.dtype, "integral"):
            raise StructureError(f"RowSparse: indices must be integers, not {indices.dtype}")
        if not shape or indices.ndim != 1 or tuple(values.shape) != (len(indices), *shape[1:]):
            raise StructureError(
                f"RowSparse: indices of shape {tuple(indices.shape)} and values of shape "
                f"{tuple(values.shape)} do not fit shape {shape}. Give one row for each index."
            )
        message = f"RowSparse: every index must be at least 0 and below {shape[0]}"
        in_range = xp.all((indices >= 0) & (indices < shape[0]))
        self.values = engine.checked(values, in_range, IndexError, message)
        self.indices = indices
        self.shape = shape

    @classmethod
    def unchecked(cls, indices: Array, values: Array, shape: Shape) -> "RowSparse":
        """Build one from parts known to be right: 1-D indices, none negative, and their rows."""
        rows = object.__new__(cls)
        rows.indices, rows.values, rows.shape = indices, values, shape
        return rows

    @property
    def dtype(self) -> Any:
        """The dtype of the values."""
        return self.values.dtype

    @property
    def ndim(self) -> int:
        """The number of axes of the dense array."""
        return len(self.shape)

    def with_values(self, values: Array) -> "RowSparse":
        """Return the same rows, holding other values."""
        return RowSparse.unchecked(self.indices, values, self.shape)

    def to_dense(self) -> Array:
        """Return the whole array."""
        engine = self._engine()
        return engine.add_rows(engine.zeros(self.shape, self.values), self.indices, self.values)

    def merged(self) -> "RowSparse":
        """Return an equal one with each row's total at its first entry, and zero at repeats."""
        return self.with_values(self._merge()[0])

    def totals(self) -> Array:
        """Return, for every entry, the total of its row.

        Repeats get the same values, so what is worked out from them can be assigned to
        `indices` in any order.
        """
        merged, first = self._merge()
        return merged[first]

    def _merge(self) -> tuple[Array, Array]:
        engine = self._engine()
        first = engine.first_occurrence(self.indices)
        zeros = engine.zeros(tuple(self.values.shape), self.values)
        return engine.add_rows(zeros, first, self.values), first

    def _engine(self) -> Any:
        return RowSparse._find_engine([self.indices, self.values], "RowSparse")

    def __add__(self, other: Array) -> Array:
        if isinstance(other, int) and other == 0:
            return self
        if tuple(getattr(other, "shape", ())) != self.shape:
            raise StructureError(
                f"RowSparse: cannot add shapes {self.shape} and "
                f"{tuple(getattr(other, 'shape', ()))}. Use to_dense() to broadcast."
            )
        return RowSparse._find_engine([self, other], "RowSparse").add(self, other)

    __radd__ = __add__

    def __neg__(self) -> "RowSparse":
        return self.with_values(-self.values)

    def __sub__(self, other: Array) -> Array:
        return self + -other

    def __rsub__(self, other: Array) -> Array:
        return -self + other

    def __mul__(self, factor: Array) -> "RowSparse":
        return self.with_values(self.values * _require_scalar(factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Array) -> "RowSparse":
        return self.with_values(self.values / _require_scalar(divisor))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise TypeError("a RowSparse never becomes dense by itself. Call to_dense().")

    def __repr__(self) -> str:
        return f"RowSparse(indices={self.indices!r}, values={self.values!r}, shape={self.shape})"


def _require_scalar(factor: Array) -> Array:
    if getattr(factor, "ndim", 0) != 0:
        raise StructureError(
            f"RowSparse: can be scaled by a number, not by shape {tuple(factor.shape)}. "
            "Use Grads to multiply two gradients."
        )
    return factor


class _RowSparseContainer(Container):
    has_attributes = True
    is_array = True

    def open(self, node: RowSparse) -> tuple[Iterable[Any], Hashable]:
        return (node.indices, node.values), node.shape

    def rebuild(self, layout: Any, children: list[Any]) -> RowSparse:
        return RowSparse.unchecked(children[0], children[1], layout)

    def keys(self, layout: Any, count: int) -> Sequence[Hashable]:
        return ("indices", "values")


register(_RowSparseContainer(RowSparse))
