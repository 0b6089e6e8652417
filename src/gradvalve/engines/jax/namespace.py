"""`jax.numpy`, with gradvalve's derivatives at the kinks where JAX's own differ.

Ties, `sign`, the roundings and `sqrt` already agree. Each function here returns the value of JAX's
own function, and takes its derivative from a surrogate that keeps the singular point out of the
differentiated branch.
"""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from gradvalve.engines.jax.valves import stop_gradient, straight_through
from gradvalve.typing import Array

Axes = int | tuple[int, ...] | None


def _is_moving(*arrays: Array) -> bool:
    """Whether a derivative could be taken. If not, JAX's own function is enough."""
    traced = [array for array in arrays if isinstance(array, jax.core.Tracer)]
    is_complex = any(jnp.iscomplexobj(array) for array in arrays if array is not None)
    return not is_complex and any(jnp.issubdtype(array.dtype, jnp.floating) for array in traced)


def absolute(x: Array, /) -> Array:
    if not _is_moving(x):
        return jnp.abs(x)
    return straight_through(jnp.abs(x), x * jnp.sign(stop_gradient(x)))


def clip(x: Array, /, min: Array = None, max: Array = None) -> Array:
    value = jnp.clip(x, min, max)
    if not _is_moving(x, min, max):
        return value
    surrogate = x if min is None else jnp.where(x <= min, min, x)
    surrogate = surrogate if max is None else jnp.where(surrogate >= max, max, surrogate)
    return straight_through(value, surrogate)


def hypot(x1: Array, x2: Array, /) -> Array:
    if not _is_moving(x1, x2):
        return jnp.hypot(x1, x2)
    # JAX computes this through `abs` and `maximum`, whose kinks spoil second derivatives on the
    # axes and diagonals. Dividing by a constant keeps the squares from overflowing.
    value = stop_gradient(jnp.hypot(x1, x2))
    at_origin = value == 0
    unit = jnp.where(at_origin, 1, value)
    first, second = (jnp.where(at_origin, 1, x) / unit for x in (x1, x2))
    return straight_through(value, unit * jnp.sqrt(first * first + second * second))


def std(x: Array, /, axis: Axes = None, *args: Any, **options: Any) -> Array:
    value = jnp.std(x, axis, *args, **options)
    if not _is_moving(x) or x.size == 0:
        return value
    # The variance of equal values need not be 0, as their mean is rounded.
    still, mask = stop_gradient(x), options.get("where")
    highest = jnp.max(still, axis, keepdims=True, initial=-jnp.inf, where=mask)
    lowest = jnp.min(still, axis, keepdims=True, initial=jnp.inf, where=mask)
    safe = jnp.where(highest == lowest, 0, x)
    return straight_through(value, _root(jnp.var(safe, axis, *args, **options), 2))


def vector_norm(x: Array, /, *, axis: Axes = None, keepdims: bool = False, ord: Any = 2) -> Array:
    value = jnp.linalg.vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)
    if not _is_moving(x) or ord == 0 or x.size == 0:
        return value
    reduce: Any = {jnp.inf: jnp.max, -jnp.inf: jnp.min}.get(ord, jnp.sum)
    if ord in (1, jnp.inf, -jnp.inf):
        return straight_through(value, reduce(absolute(x), axis, keepdims=keepdims))
    # An even power is smooth at 0, and `abs` would lose its second derivative there.
    base = x if ord % 2 == 0 else absolute(x)
    powers = base ** (int(ord) if ord % 1 == 0 else ord)
    return straight_through(value, _root(reduce(powers, axis, keepdims=keepdims), ord))


def matrix_norm(x: Array, /, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    return norm(x, ord, (-2, -1), keepdims)


def norm(x: Array, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Array:
    value = jnp.linalg.norm(x, ord, axis, keepdims)
    if not _is_moving(x):
        return value
    axes = tuple(range(x.ndim)) if axis is None else (axis,) if isinstance(axis, int) else axis
    if ord in (None, "fro", "f"):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if ord in (1, -1, jnp.inf, -jnp.inf):
        # These norms see only absolute values, and JAX's own `abs` has slope 1 at 0.
        return straight_through(value, jnp.linalg.norm(absolute(x), ord, axes, keepdims))
    at_origin = jnp.all(x == 0, axes, keepdims=True)
    return straight_through(value, jnp.linalg.norm(jnp.where(at_origin, 0, x), ord, axes, keepdims))


def _root(total: Array, degree: float) -> Array:
    """A surrogate for the root that is flat where `total` is 0."""
    safe = jnp.where(total == 0, 1, total)
    return jnp.sqrt(safe) if degree == 2 else safe ** (1 / degree)


def _overlay(base: ModuleType, **replacements: Any) -> ModuleType:
    module = ModuleType(f"gradvalve.namespace({base.__name__})", base.__doc__)
    vars(module).update(replacements, __getattr__=lambda name: getattr(base, name))
    vars(module)["__dir__"] = lambda: dir(base)
    return module


NAMESPACE = _overlay(
    jnp,
    abs=absolute,
    absolute=absolute,
    clip=clip,
    hypot=hypot,
    std=std,
    linalg=_overlay(jnp.linalg, matrix_norm=matrix_norm, norm=norm, vector_norm=vector_norm),
)
