"""Sparse arrays that are not sparse by rows, such as CSR matrices, in one form for all engines."""

from typing import Any, NamedTuple

import numpy as np

from gradvalve.engines.protocol import Engine
from gradvalve.errors import TraceError
from gradvalve.sparse import RowSparse
from gradvalve.typing import Array, Shape

LAYOUTS = ("coo", "csr", "csc")


class Coordinates(NamedTuple):
    """The entries of a sparse array, in order and without repeats, as NumPy arrays."""

    layout: str
    shape: Shape
    indices: Any
    """One row for each sparse axis, and one column for each entry."""
    values: Any


def to_coordinates(engine: Engine, sparse: Array) -> Coordinates:
    """Return the entries of a SciPy matrix or a sparse tensor."""
    if engine.is_built_in:
        entries = engine.read(sparse).tocoo(copy=True)
        entries.sum_duplicates()
        layout, indices, values = sparse.format, np.stack(entries.coords), entries.data
    else:
        entries = sparse.detach().to_sparse_coo().coalesce()
        layout = str(sparse.layout).removeprefix("torch.sparse_")
        indices, values = engine.to_numpy(entries.indices()), engine.to_numpy(entries.values())
    layout = layout if layout in LAYOUTS else "coo"
    return Coordinates(layout, tuple(sparse.shape), indices.astype(np.int64), values)


def from_coordinates(engine: Engine, entries: Coordinates, like: Array | None) -> Array:
    """Return an array of `engine`: sparse in the same layout if it has that, else dense."""
    layout, shape, indices, values = entries
    if engine.name == "torch":
        import torch

        parts = engine.from_numpy(indices, like), engine.from_numpy(values, like)
        tensor = torch.sparse_coo_tensor(*parts, shape, check_invariants=False).coalesce()
        return tensor.to_sparse(layout=getattr(torch, f"sparse_{layout}"))
    if engine.is_built_in and len(indices) == len(shape) == 2 and values.dtype.char in "fd":
        import scipy.sparse

        kind = "matrix" if isinstance(like, scipy.sparse.spmatrix) else "array"
        return getattr(scipy.sparse, f"{layout}_{kind}")((values, tuple(indices)), shape=shape)
    dense = np.zeros(shape, values.dtype)
    np.add.at(dense, tuple(indices), values)
    return engine.from_numpy(dense, like)


def sliced(engine: Engine, sparse: Array, axis: int, span: slice) -> Array:
    """Return a stretch of one axis in the same layout, though few layouts can be indexed."""
    key = (*[slice(None)] * axis, span)
    if isinstance(sparse, RowSparse):
        return sparse.to_dense()[key]
    if engine.is_built_in:
        if not type(sparse).__module__.startswith("scipy."):
            raise TraceError(
                "accumulate: a sparse matrix that is being compiled or differentiated cannot be "
                "split. Write accumulate(jit(f), n), or give it None in in_axes."
            )
        indexable = sparse if sparse.format in ("csr", "csc") else sparse.tocsr()
        return indexable[key].asformat(sparse.format)
    positions = engine.namespace.arange(span.start, span.stop, device=sparse.device)
    part = sparse.to_sparse_coo().index_select(axis, positions).coalesce()
    is_plain_layout = str(sparse.layout).removeprefix("torch.sparse_") in LAYOUTS
    return part.to_sparse(layout=sparse.layout) if is_plain_layout else part
