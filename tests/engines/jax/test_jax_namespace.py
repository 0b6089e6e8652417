"""Away from the kinks, the namespace has the values and derivatives of `jax.numpy`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradvalve as gv
from support.engines import assert_close

MASK = np.array([True, True, False])
CALLS = {
    "abs": lambda xp, x: xp.abs(x),
    "complex_abs": lambda xp, x: xp.abs(x + 1j * x**2),
    "clip_by_arrays": lambda xp, x: xp.clip(x[0], x[1] - 0.5, x[1] + 0.5),
    "clip_wider_than_its_input": lambda xp, x: xp.clip(x[0, 0], x[1], None),
    "hypot": lambda xp, x: xp.hypot(x, x[0] + 1),
    "huge_hypot": lambda xp, x: xp.hypot(1e200 * x, 1e200) / 1e200,
    "std": lambda xp, x: xp.std(x, axis=1, correction=1, keepdims=True),
    "masked_std": lambda xp, x: xp.std(x, 1, where=MASK),
    "vector_norm": lambda xp, x: xp.linalg.vector_norm(x, axis=0, keepdims=True),
    "fractional_norm": lambda xp, x: xp.linalg.vector_norm(x, ord=1.5),
    "negative_norm": lambda xp, x: xp.linalg.vector_norm(x, axis=1, ord=-2),
    "least_magnitude": lambda xp, x: xp.linalg.norm(x, -np.inf, 1),
    "frobenius_norm": lambda xp, x: xp.linalg.matrix_norm(x),
    "column_norm": lambda xp, x: xp.linalg.matrix_norm(x, ord=1),
    "nuclear_norm": lambda xp, x: xp.linalg.norm(x, "nuc", keepdims=True),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_smooth_points_are_unchanged(call):
    x = jnp.asarray(np.random.default_rng(0).normal(size=(2, 3)))

    def derivatives(xp):
        def first(x):
            return jax.jvp(lambda x: call(xp, x), (x,), (jnp.cos(x),))

        return *first(x), jax.grad(lambda x: jnp.sum(jnp.sin(first(x)[1])))(x)

    ours, theirs = jax.jit(lambda: (derivatives(gv.namespace(x)), derivatives(jnp)))()
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected, rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("order", [1, 2, np.inf, "nuc"])
def test_matrix_norms_are_flat_at_the_origin(order):
    x = jnp.zeros((2, 2))
    gradient = jax.jit(jax.grad(lambda x: gv.namespace(x).linalg.matrix_norm(x, ord=order)))(x)
    assert_close(gradient, np.zeros((2, 2)))


def test_the_rest_is_jax_numpy_itself():
    xp = gv.namespace(jnp.zeros(()))
    assert (xp.sin, xp.linalg.solve, xp.float32) == (jnp.sin, jnp.linalg.solve, jnp.float32)
    assert xp.abs(jnp.array(-2)).dtype == jnp.array(2).dtype
