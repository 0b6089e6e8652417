"""Primitives that return operands untouched, and so differ from nothing only in their derivative.

The valves are primitives, not `jax.custom_jvp` or `jax.custom_vjp` functions. JAX inlines those
when it splits the body of a `lax.scan` for the backward pass, so a second derivative no longer sees
them and is silently wrong. A primitive stays in the program until it is lowered, to nothing.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from gradvalve.typing import Array


def identity_primitive(name: str) -> Primitive:
    """A primitive whose value is its first operand."""
    primitive = Primitive(name)
    primitive.def_impl(lambda value, *_: jnp.asarray(value))
    primitive.def_abstract_eval(lambda value, *_: value)
    mlir.register_lowering(primitive, lambda _context, value, *_: [value])
    return primitive


def batch_first(operands: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
    """The operands of a batching rule, each with the batch as its first axis."""
    pairs = list(zip(operands, axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    return [
        jnp.broadcast_to(operand, (size, *jnp.shape(operand)))
        if axis is None
        else jnp.moveaxis(operand, axis, 0)
        for operand, axis in pairs
    ]


def vary_together(*operands: Array) -> list[Array]:
    """Inside `jax.shard_map`, marks each operand as varying over the mesh axes that any one does.

    JAX's own ops do the same. It is the transpose of this mark that sums, over the devices, the
    gradient of a value that they all share.
    """
    varying = [_varying_axes(operand) for operand in operands]
    union = frozenset[Any]().union(*varying)
    return [
        operand if own == union else _mark_varying(operand, tuple(sorted(union - own, key=str)))
        for operand, own in zip(operands, varying, strict=True)
    ]


def _varying_axes(operand: Array) -> frozenset[Any]:
    kind: Any = jax.typeof(operand)
    # JAX 0.10 renamed the attribute.
    return frozenset(kind.mat.varying if hasattr(kind, "mat") else kind.vma)


def _mark_varying(operand: Array, axes: tuple[Any, ...]) -> Array:
    lax: Any = jax.lax
    # JAX 0.8 renamed the function.
    if hasattr(lax, "pcast"):
        return lax.pcast(operand, axes, to="varying")
    return lax.pvary(operand, axes)
