"""PyTorch's Array API namespace, with the functions replaced that break the table of kinks."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import array_api_compat.torch as standard
import array_api_compat.torch.linalg as standard_linalg
import torch
from torch import Tensor

from gradvalve.engines.torch import traces


def asarray(
    obj: Any, /, *, dtype: Any = None, device: Any = None, copy: bool | None = None
) -> Tensor:
    """Convert to a tensor. One that already is keeps its derivatives."""
    if not isinstance(obj, Tensor):
        converted: Tensor = standard.asarray(obj, dtype=dtype, device=device, copy=copy)
        return converted
    result = obj.to(device=device, dtype=dtype, copy=bool(copy))
    if copy is False and result is not obj:
        raise ValueError("asarray: another dtype or device needs a copy, but copy=False")
    return result


def clip(x: Tensor, /, min: Any = None, max: Any = None) -> Tensor:
    """Limit `x` to an interval. At a bound, the derivative belongs to the bound."""
    if not x.is_floating_point() or (min is None and max is None):
        clipped: Tensor = standard.clip(x, min, max)
        return clipped
    bounds = [bound for bound in (min, max) if bound is not None]
    tensors = [bound for bound in bounds if isinstance(bound, Tensor)]
    if not any(traces.may_be_differentiated(tensor) for tensor in (x, *tensors)):
        are_numbers = not tensors and all(bound == bound for bound in bounds)
        if are_numbers or len(tensors) == len(bounds):
            return torch.clamp(x, min, max)
    # A NaN bound compares false, but must be the result.
    if min is not None:
        x = torch.where((x <= min) | (min != min), min, x)
    if max is not None:
        x = torch.where((x >= max) | (max != max), max, x)
    return x


def sign(x: Tensor, /) -> Tensor:
    """Return -1, 0, 1 or NaN. Indexing by a mask, as is usual, would fail under `vmap`."""
    if not x.is_floating_point():
        return torch.sgn(x)
    return torch.where(torch.isnan(x), x.detach(), torch.sign(x))


def hypot(x1: Any, x2: Any, /) -> Tensor:
    """Return the length of a vector of two entries, with derivative 0 at the origin."""
    dtype = standard.result_type(x1, x2)
    device = (x1 if isinstance(x1, Tensor) else x2).device
    x1, x2 = asarray(x1, dtype=dtype, device=device), asarray(x2, dtype=dtype, device=device)
    at_origin = (x1 == 0) & (x2 == 0)
    return torch.where(at_origin, 0, torch.hypot(torch.where(at_origin, 1, x1), x2))


def std(
    x: Tensor, /, *, axis: Any = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """Return the standard deviation, with derivative 0 where the values are equal."""
    variance: Tensor = standard.var(x, axis=axis, correction=correction, keepdims=keepdims)
    if x.numel() == 0 or not traces.may_be_differentiated(x):
        return variance.sqrt()
    # Rounding can leave equal values a variance above zero, so they are compared directly.
    values = x.detach()
    largest = standard.max(values, axis=axis, keepdims=keepdims)
    is_flat = (largest == standard.min(values, axis=axis, keepdims=keepdims)) | (variance == 0)
    return torch.where(is_flat, variance.detach().sqrt(), torch.where(is_flat, 1, variance).sqrt())


def vector_norm(x: Tensor, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    """Return a norm of vectors, with every derivative 0 at the origin."""
    norm = functools.partial(standard_linalg.vector_norm, axis=axis, keepdims=keepdims, ord=ord)
    return _flat_at_origin(norm, x, axis, keepdims)


def matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    """Return a norm of matrices, with every derivative 0 at the origin."""
    norm = functools.partial(torch.linalg.matrix_norm, keepdim=keepdims, ord=ord)
    return _flat_at_origin(norm, x, (-2, -1), keepdims)


def _flat_at_origin(
    norm: Callable[[Tensor], Tensor], x: Tensor, axis: Any, keepdims: bool
) -> Tensor:
    if not traces.may_be_differentiated(x):
        return norm(x)
    is_zero = x == 0
    shifted = torch.where(standard.all(is_zero, axis=axis, keepdims=True), 1, x)
    return torch.where(standard.all(is_zero, axis=axis, keepdims=keepdims), 0, norm(shifted))


def _extended(base: ModuleType, name: str, **replacements: Any) -> ModuleType:
    module = ModuleType(name, base.__doc__)
    members = {member: getattr(base, member) for member in base.__all__ if member in vars(base)}
    vars(module).update(members | replacements, __all__=list(members | replacements))
    return module


NAMESPACE = _extended(
    standard,
    f"{__name__}.torch",
    asarray=asarray,
    clip=clip,
    hypot=hypot,
    sign=sign,
    std=std,
    linalg=_extended(
        standard_linalg, f"{__name__}.linalg", matrix_norm=matrix_norm, vector_norm=vector_norm
    ),
)
