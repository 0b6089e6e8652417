"""The built-in engine's Array API namespace: NumPy's own, made to accept traced values."""

from typing import Any

import numpy as np

from gradvalve.autodiff.dispatch import RULES
from gradvalve.autodiff.methods import ArrayMethods
from gradvalve.autodiff.numpy_api.operands import converted, copied, operand, result_dtype
from gradvalve.typing import Array


def __getattr__(name: str) -> Any:
    return getattr(np, name)


def asarray(obj: Any, /, *, dtype: Any = None, device: Any = None, copy: Any = None) -> Array:
    if not isinstance(obj, ArrayMethods):
        return np.asarray(obj, dtype=dtype, device=device, copy=copy)
    x = operand(obj) if dtype is None else converted(obj, np.dtype(dtype))
    return copied(x) if copy else x


def astype(x: Any, dtype: Any, /, *, copy: bool = True) -> Array:
    return RULES[np.astype](x, dtype, copy=copy)


def result_type(*arrays_and_dtypes: Any) -> Any:
    return np.result_type(
        *(result_dtype(x) if isinstance(x, ArrayMethods) else x for x in arrays_and_dtypes)
    )


def take(x: Any, indices: Any, /, *, axis: int | None = None) -> Array:
    import operator

    return RULES[operator.getitem](x, (slice(None),) * ((axis or 0) % x.ndim) + (indices,))
