"""Kinks, infinities and NaN."""

import math

import numpy as np
import pytest

import gradvalve as gv
from gradvalve import nn
from support.engines import assert_close

INF, NAN = math.inf, math.nan
POINTS = [-INF, -1e200, 0.0, 1e200, INF]
PEAK = math.sqrt(2 / math.pi)

pytestmark = pytest.mark.filterwarnings("error")


def evaluated(engine, function, values):
    """Eager JAX would compile op by op."""
    return (gv.jit(function) if engine.name == "jax" else function)(engine.array(values))


def gradient_of(function):
    return gv.grad(lambda x: function(x).sum())


@pytest.mark.parametrize(
    ("function", "values", "slopes", "curvature_at_0"),
    [
        (nn.relu, [0, 0, 0, 1e200, INF], [0, 0, 0, 1, 1], 0),
        (nn.sigmoid, [0, 0, 0.5, 1, 1], [0, 0, 0.25, 0, 0], 0),
        (nn.softplus, [0, 0, math.log(2), 1e200, INF], [0, 0, 0.5, 1, 1], 0.25),
        (nn.gelu, [0, 0, 0, 1e200, INF], [0, 0, 0.5, 1, 1], PEAK),
        (lambda x: nn.gelu(x, "tanh"), [0, 0, 0, 1e200, INF], [0, 0, 0.5, 1, 1], PEAK),
    ],
)
def test_activations_at_zero_and_infinity(engine, function, values, slopes, curvature_at_0):
    first = gradient_of(function)
    assert_close(evaluated(engine, function, POINTS), values)
    assert_close(evaluated(engine, first, POINTS), slopes)
    assert_close(evaluated(engine, gradient_of(first), POINTS), [0, 0, curvature_at_0, 0, 0])
    assert_close(evaluated(engine, function, [NAN] * 5), [NAN] * 5)


def test_softplus_keeps_its_curvature_far_out():
    assert_close(gv.derivative(nn.softplus, order=2)(40.0), 4.2483543e-18, rtol=1e-7)


@pytest.mark.parametrize(("function", "expected"), [(nn.relu, 0.0), (nn.softplus, 0.25)])
def test_second_derivatives_at_zero_survive_a_jax_scan(function, expected):
    import jax

    def scanned(x):
        return jax.lax.scan(lambda carry, _: (function(carry), None), x, length=1)[0]

    # The square of ReLU shows the slope that the second pass sees.
    outer = (lambda x: scanned(x) ** 2) if function is nn.relu else scanned
    assert_close(jax.jit(jax.grad(jax.grad(outer)))(0.0), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.softmax(x)[0],
        lambda x: nn.log_softmax(x)[0],
        nn.logsumexp,
        lambda x: nn.cross_entropy(x, 1),
        lambda x: nn.cross_entropy(x, [0.25, 0.75, 0.0][: len(x)]),
    ],
)
def test_a_masked_entry_is_as_good_as_absent(engine, function):
    def expansion(x):
        return function(x), gv.grad(function)(x), gv.hessian(function)(x)

    value, gradient, hessian = evaluated(engine, expansion, [1000.0, 1001.0, -INF])
    expected = expansion(np.array([1000.0, 1001.0]))
    assert_close(value, expected[0])
    assert_close(gradient, np.pad(expected[1], (0, 1)))
    assert_close(hessian, np.pad(expected[2], (0, 1)))


def test_logsumexp_is_max_where_that_is_infinite(engine):
    rows = [[-INF, -INF], [INF, 0.0], [INF, INF], [-INF, 3.0]]

    def function(x):
        return nn.logsumexp(x, 1)

    assert_close(evaluated(engine, function, rows), [-INF, INF, INF, 3])
    gradient = evaluated(engine, lambda x: gv.vjp(function, x)[1](engine.array([1.0] * 4))[0], rows)
    assert_close(gradient, [[0.5, 0.5], [1, 0], [0.5, 0.5], [0, 1]])
    nested = evaluated(engine, gv.grad(lambda x: nn.logsumexp(function(x))), [rows[0], rows[3]])
    assert_close(nested, [[0, 0], [0, 1]])


def test_nan_is_not_hidden(engine):
    for function in (nn.logsumexp, lambda x: nn.cross_entropy(x, [0.0, 1.0])):
        value, gradient = evaluated(engine, gv.value_and_grad(function), [NAN, 1.0])
        assert_close(value, NAN)
        assert_close(gradient, [NAN, NAN])


def test_empty_axes(engine):
    empty = engine.array(np.zeros((2, 0)))
    engine.assert_close(nn.logsumexp(empty, 1), [-INF, -INF])
    for function in (nn.softmax, nn.log_softmax):
        engine.assert_close(function(empty), np.zeros((2, 0)))


def test_layer_norm_of_equal_values_is_zero_with_a_finite_gradient(engine):
    value, gradient = evaluated(
        engine, gv.value_and_grad(lambda x: nn.layer_norm(x, eps=0.25)[0]), [3.0, 3.0]
    )
    assert_close(value, 0.0)
    assert_close(gradient, [1.0, -1.0])
