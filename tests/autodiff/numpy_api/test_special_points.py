"""Derivatives at kinks, zeros, ties and infinities, eagerly and compiled."""

import math

import numpy as np
import pytest
from scipy import special

import gradvalve as gv

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INF, NAN = np.inf, np.nan

GRADIENTS = {
    "logaddexp of two impossible events": (np.logaddexp.reduce, [-INF, -INF, 1], [0, 0, 1]),
    "logaddexp2 at a tie": (np.logaddexp2.reduce, [3, 3], [0.5, 0.5]),
    "logaddexp far apart": (np.logaddexp.reduce, [1e300, -1e300], [1, 0]),
    "hypot at the origin": (np.hypot.reduce, [0, 0], [0, 0]),
    "hypot where squares overflow": (np.hypot.reduce, [3e200, -4e200], [0.6, -0.8]),
    "hypot where squares underflow": (np.hypot.reduce, [3e-200, 4e-200], [0.6, 0.8]),
    "arctan2 at the origin": (lambda v: np.arctan2(*v), [0, 0], [0, 0]),
    "arctan2 far out": (lambda v: np.arctan2(*v), [3e200, 4e200], [1.6e-201, -1.2e-201]),
    "arcsin at the ends": (np.arcsin, [-1, 1], [INF, INF]),
    "arcsinh far out": (np.arcsinh, [1e200], [1e-200]),
    "a branch that was not taken": (lambda v: np.where(v < 1, np.arctanh(v), v), [1, 2], [1, 1]),
    "fmax skips NaN and shares ties": (lambda v: np.fmax(v, [NAN, 2, 1]), [1, 2, NAN], [1, 0.5, 0]),
    "modf at whole numbers": (lambda v: np.modf(v)[0], [2, -3, 0], [1, 1, 1]),
    "round at halves": (lambda v: np.round(v, 1), [0.25, 1], [0, 0]),
    "cumprod with one zero": (np.cumprod, [3, 0, 2], [1, 9, 0]),
    "cumprod with two zeros": (np.cumprod, [0, 5, 0, 7], [6, 0, 0, 0]),
    "cumprod of a zero and overflow": (
        lambda v: np.cumprod(v)[1],
        [0, 1e300, 1e300],
        [1e300, 0, 0],
    ),
    "a running maximum shares ties": (
        lambda v: np.maximum.accumulate(v)[-1],
        [2, 1, 2, 2],
        [1 / 3, 0, 1 / 3, 1 / 3],
    ),
    "nanmax shares ties": (np.nanmax, [2, NAN, 2], [0.5, 0, 0.5]),
    "nanmean": (np.nanmean, [1, NAN, 3], [0.5, 0, 0.5]),
    "nanvar": (np.nanvar, [1, NAN, 3], [-1, 0, 1]),
    "nanstd of equal values": (np.nanstd, [0.1, NAN, 0.1, 0.1], [0, 0, 0, 0]),
    "nanprod with a zero": (np.nanprod, [0, NAN, 3], [3, 0, 0]),
    "nanmedian": (np.nanmedian, [4, NAN, 1, 9, 2], [0.5, 0, 0, 0, 0.5]),
    "a row of NaN that is not used": (
        lambda v: np.nanmean(v.reshape(2, 2), 1)[0],
        [1, 3, NAN, NAN],
        [0.5, 0.5, 0, 0],
    ),
    "median beside infinity": (np.median, [INF, 1, -INF], [0, 1, 0]),
    "quantile by its level, at both ends": (lambda q: np.quantile([1.0, 2, 5], q), [0, 1], [2, 6]),
    "ptp of equal values": (np.ptp, [2, 2], [0, 0]),
    "nan_to_num": (np.nan_to_num, [NAN, INF, 2], [0, 0, 1]),
    "interp at and beyond knots": (
        lambda v: np.interp(v, [0, 1, 2], [0, 3, 4]),
        [-1, 0, 1, 2, INF],
        [0, 3, 1, 1, 0],
    ),
    "select": (lambda v: np.select([v > 0], [np.log(v)]), [-1, 0, 2], [0, 0, 0.5]),
    "triu hides NaN": (
        lambda v: np.triu(np.sqrt(v.reshape(2, 2))),
        [1, 4, -1, 1],
        [0.5, 0.25, 0, 0.5],
    ),
    "a leading coefficient of zero": (lambda p: np.polymul(p, [1, 2]), [0, 1], [3, 3]),
    "vander at zero": (lambda v: np.vander(v, 3), [0], [1]),
    "xlogy at a zero weight": (lambda v: special.xlogy(0.0, v), [0], [0]),
    "rgamma at its zeros": (special.rgamma, [0, -1, -2], [1, -1, 2]),
    "i0e and i1e at zero": (lambda v: special.i0e(v[0]) + special.i1e(v[1]), [0, 0], [0, 0.5]),
    "gammainc at zero": (lambda v: special.gammainc([1.0, 2.0], v), [0, 0], [1, 0]),
    "betainc at the ends": (lambda v: special.betainc(1.0, 2.0, v), [0, 1], [2, 0]),
    "boxcox at exponent zero": (lambda v: special.boxcox(*v), [math.e, 0], [1 / math.e, 0.5]),
    "log_ndtr in both tails": (special.log_ndtr, [-1e8, 50], [1e8, 0]),
    "log_expit in both tails": (special.log_expit, [-800, 800], [1, 0]),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient_in_each_mode(name):
    function, point, expected = GRADIENTS[name]
    point = np.array(point, float)

    def total(v):
        return np.sum(function(v))

    by_tangents = [gv.jvp(total, (point,), (each,))[1] for each in np.eye(point.size)]
    for found in (gv.grad(total)(point), gv.jit(gv.grad(total))(point), by_tangents):
        np.testing.assert_allclose(found, expected, rtol=1e-14)


def test_the_hessian_of_cumprod_is_right_at_two_zeros():
    # The sum is a + ab + abc.
    hessian = gv.hessian(lambda v: np.sum(np.cumprod(v)))(np.array([0.0, 0.0, 2.0]))
    np.testing.assert_array_equal(hessian, [[0, 3, 0], [3, 0, 0], [0, 0, 0]])


@pytest.mark.parametrize("order", [2, 3, 4])
def test_higher_derivatives_stay_zero_at_the_origin_and_among_impossible_events(order):
    assert gv.derivative(np.hypot.reduce, order)(np.zeros(2)) == 0
    assert gv.derivative(np.logaddexp.reduce, order)(np.array([-INF, -INF, 1]), np.arange(3.0)) == 0


def test_a_long_cumprod_has_the_gradient_of_the_closed_form():
    v = np.random.default_rng(0).uniform(0.9, 1.1, 1000)
    expected = np.cumsum(np.cumprod(v)[::-1])[::-1] / v
    np.testing.assert_allclose(gv.grad(lambda v: np.sum(np.cumprod(v)))(v), expected, rtol=1e-12)


def test_a_product_of_alternating_factors_does_not_overflow():
    factors = np.tile(np.float32([256, 1 / 256]), 32)
    value, gradient = gv.value_and_grad(np.prod)(factors)
    assert value == 1
    assert gradient.tolist() == (1 / factors).tolist()


def test_the_cube_root_has_no_finite_derivative_at_zero():
    assert [gv.derivative(np.cbrt, order)(0.0) for order in (1, 2)] == [np.inf, -np.inf]
