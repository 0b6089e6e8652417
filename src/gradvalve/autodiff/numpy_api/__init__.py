"""NumPy's functions for traced values, as short compositions of the core ops.

Importing a module here registers its rules in `dispatch.RULES`. Rules work on plain arrays too.
"""

from gradvalve.autodiff.numpy_api import (
    creation,
    cumulative,
    einsum,
    indexing,
    joining,
    linalg,
    pointwise,
    products,
    reductions,
    selection,
    shaping,
    special,
    ufuncs,
)

__all__ = [
    "creation",
    "cumulative",
    "einsum",
    "indexing",
    "joining",
    "linalg",
    "pointwise",
    "products",
    "reductions",
    "selection",
    "shaping",
    "special",
    "ufuncs",
]
