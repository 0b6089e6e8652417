"""PyTorch's sparse tensors as gradients: read, rebuilt and added without becoming dense."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradvalve.sparse import RowSparse


def is_sparse(leaf: Any) -> bool:
    """Whether `leaf` is a sparse tensor of any layout."""
    # The compiler takes in no sparse tensor, and forbids a backward rule to ask for a layout.
    if not isinstance(leaf, Tensor) or torch.compiler.is_dynamo_compiling():
        return False
    return leaf.layout is not torch.strided


def to_dense(tensor: Tensor) -> Tensor:
    """Return `tensor` with the ordinary layout."""
    return tensor.to_dense() if is_sparse(tensor) else tensor


def copied(tensor: Tensor) -> Tensor:
    """Return a copy with ordinary strides: PyTorch reads one value of stride 0 as a zero."""
    if tensor.requires_grad or not tensor.is_sparse:
        return tensor.clone()
    values = tensor._values().clone(memory_format=torch.contiguous_format)
    return torch.sparse_coo_tensor(
        tensor._indices().clone(), values, tensor.shape, check_invariants=False
    )


def as_rows(tensor: Tensor) -> RowSparse | None:
    """Return the rows of a tensor that is sparse in its first axis alone, else `None`."""
    if not is_sparse(tensor) or tensor.layout is not torch.sparse_coo or tensor.sparse_dim() != 1:
        return None
    if tensor.requires_grad:
        # Only the values of a coalesced tensor are differentiable.
        tensor = tensor.coalesce()
        return RowSparse.unchecked(tensor.indices()[0], tensor.values(), tuple(tensor.shape))
    return RowSparse.unchecked(tensor._indices()[0], tensor._values(), tuple(tensor.shape))


def from_rows(rows: RowSparse) -> Tensor:
    """Return `rows` as the kind of tensor that a sparse embedding has for a gradient."""
    indices = rows.indices.to(torch.int64).unsqueeze(0)
    return torch.sparse_coo_tensor(indices, rows.values, rows.shape, check_invariants=False)


def stored_values(tensor: Tensor) -> tuple[Tensor, Callable[[Any], Tensor]]:
    """Return the values, repeats summed, and a function that puts others in their places."""
    coordinates = _coordinates(tensor)
    indices, shape, restore = coordinates.indices(), tensor.shape, _layout_of(tensor)

    def rebuild(values: Tensor) -> Tensor:
        return restore(
            torch.sparse_coo_tensor(
                indices, values, shape, check_invariants=False, is_coalesced=True
            )
        )

    return coordinates.values(), rebuild


def entries_at(tensor: Tensor, pattern: Tensor) -> Tensor:
    """Return the entries of any `tensor` that line up with the `stored_values` of `pattern`."""
    mask = _coordinates(pattern.detach())
    if not is_sparse(tensor):
        return tensor[tuple(mask.indices())]
    tensor, wanted = _entry_by_entry(tensor), _entry_by_entry(mask)
    stored, sought = _flat_positions(tensor), _flat_positions(wanted)
    # One more entry, a zero, answers for every position that is not stored.
    values = torch.cat([tensor.values(), tensor.values().new_zeros(1)])
    places = torch.searchsorted(stored, sought)
    is_stored = torch.cat([stored, stored.new_full((1,), -1)])[places] == sought
    return values[torch.where(is_stored, places, -1)].reshape(mask.values().shape)


def on_pattern(gradient: Tensor, pattern: Tensor) -> Tensor:
    """Return the gradient of a sparse tensor in that tensor's layout, at its entries alone."""
    if is_sparse(gradient):
        return gradient
    _, rebuild = stored_values(pattern.detach())
    return rebuild(entries_at(gradient, pattern))


def add(first: Tensor, second: Tensor) -> Tensor:
    """Return the sum of tensors of any layouts: sparse if both are."""
    if is_sparse(first):
        first, second = second, first
    if not is_sparse(second):
        return first + second
    dtype = torch.promote_types(first.dtype, second.dtype)
    first, second = first.to(dtype), second.to(dtype)
    if not is_sparse(first):
        # PyTorch adds a sparse tensor only from the right, and not in every layout.
        return first + (second if second.is_sparse else _coordinates(second))
    if first.sparse_dim() != second.sparse_dim():
        return _entry_by_entry(first) + _entry_by_entry(second)
    if first.is_sparse and second.is_sparse:
        return first + second
    return _layout_of(second)((_coordinates(first) + _coordinates(second)).coalesce())


def _coordinates(tensor: Tensor) -> Tensor:
    if not tensor.is_sparse:
        return tensor.to_sparse(layout=torch.sparse_coo).coalesce()
    if tensor.dtype in (torch.float16, torch.bfloat16) and not tensor.is_coalesced():
        # A sum in half precision stops growing after a few hundred repeats.
        return tensor.float().coalesce().to(tensor.dtype)
    return tensor.coalesce()


def _layout_of(tensor: Tensor) -> Callable[[Tensor], Tensor]:
    layout = tensor.layout
    if layout is torch.sparse_coo:
        return lambda coordinates: coordinates
    block = None
    if layout in (torch.sparse_bsr, torch.sparse_bsc):
        block = tuple(tensor.detach().values().shape[1:3])
    return lambda coordinates: coordinates.to_sparse(layout=layout, blocksize=block)


def _entry_by_entry(tensor: Tensor) -> Tensor:
    """Return `tensor` with every axis sparse."""
    tensor = _coordinates(tensor)
    values = tensor.values()
    positions = torch.ones_like(values, dtype=torch.bool).nonzero().T
    indices = torch.cat([tensor.indices()[:, positions[0]], positions[1:]])
    return torch.sparse_coo_tensor(
        indices, values.flatten(), tensor.shape, check_invariants=False, is_coalesced=True
    )


def _flat_positions(tensor: Tensor) -> Tensor:
    positions = tensor.indices().new_zeros(tensor._nnz())
    for indices, length in zip(tensor.indices(), tensor.shape, strict=True):
        positions = positions * length + indices
    return positions
