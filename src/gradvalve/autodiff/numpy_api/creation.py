"""Arrays made in the likeness of a tensor. Unlike a plain array, each can be assigned tensors."""

from typing import Any

import numpy as np

from gradvalve.autodiff.dispatch import implements
from gradvalve.autodiff.numpy_api.operands import converted, copied, operand
from gradvalve.autodiff.numpy_api.shaping import as_shape, broadcast_to
from gradvalve.autodiff.tensor import assignable
from gradvalve.typing import Array


@implements(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Array:
    like = operand(a)
    value = converted(fill_value, like.dtype if dtype is None else np.dtype(dtype))
    return assignable(copied(broadcast_to(value, like.shape if shape is None else as_shape(shape))))


@implements(np.zeros_like, np.empty_like)
def zeros_like(a: Any, dtype: Any = None, *, shape: Any = None) -> Array:
    return full_like(a, 0, dtype, shape=shape)


@implements(np.ones_like)
def ones_like(a: Any, dtype: Any = None, *, shape: Any = None) -> Array:
    return full_like(a, 1, dtype, shape=shape)
