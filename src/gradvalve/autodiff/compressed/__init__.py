"""SciPy's sparse matrices under transforms: a fixed pattern, and values that traces follow."""

from gradvalve.autodiff.compressed import trees
from gradvalve.autodiff.compressed.matrix import SparseTensor, SparseVariable, opened
from gradvalve.autodiff.scipy_operators import is_matrix

__all__ = ["SparseTensor", "SparseVariable", "is_matrix", "opened", "trees"]
