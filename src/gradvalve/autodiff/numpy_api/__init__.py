"""NumPy's functions for traced values, as short compositions of the core ops.

Importing a module here registers its rules in `dispatch.RULES`. Rules work on plain arrays too.
"""

from gradvalve.autodiff.numpy_api import (
    creation,
    indexing,
    joining,
    products,
    reductions,
    shaping,
    ufuncs,
)

__all__ = ["creation", "indexing", "joining", "products", "reductions", "shaping", "ufuncs"]
