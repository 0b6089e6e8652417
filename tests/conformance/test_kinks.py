"""Where a function has no derivative, `namespace` and `nn` choose the same one on every engine."""

import numpy as np
import pytest

import gradvalve as gv
from support.engines import assert_close
from support.modes import differentiate, every_mix

THIRD = 1 / 3

# A function of the namespace and a vector of three, a point, and the gradient of its sum there.
KINKS = {
    "abs": (lambda xp, x: xp.abs(x), [-2, 0, 2], [-1, 0, 1]),
    "abs_at_negative_zero": (lambda xp, x: xp.abs(x), [-0.0, np.inf, -np.inf], [0, 1, -1]),
    "relu": (lambda xp, x: gv.nn.relu(x), [-2, 0, 2], [0, 0, 1]),
    "sign": (lambda xp, x: xp.sign(x), [-2, 0, 2], [0, 0, 0]),
    "floor": (lambda xp, x: xp.floor(x), [0, 0.5, 1], [0, 0, 0]),
    "ceil": (lambda xp, x: xp.ceil(x), [0, 0.5, 1], [0, 0, 0]),
    "round": (lambda xp, x: xp.round(x), [0, 0.5, 1], [0, 0, 0]),
    "clip": (lambda xp, x: xp.clip(x, -1.0, 1.0), [-1, 0, 1], [0, 1, 0]),
    "clip_below": (lambda xp, x: xp.clip(x, min=0.0), [-1, 0, 1], [0, 0, 1]),
    "clip_above": (lambda xp, x: xp.clip(x, max=0.0), [-1, 0, 1], [1, 0, 0]),
    "maximum": (lambda xp, x: xp.maximum(x, xp.ones_like(x)), [0, 1, 2], [0, 0.5, 1]),
    "minimum": (lambda xp, x: xp.minimum(x, xp.ones_like(x)), [0, 1, 2], [1, 0.5, 0]),
    "maximum_of_a_number": (lambda xp, x: xp.maximum(x, 1.0), [0, 1, 2], [0, 0.5, 1]),
    "maximum_of_itself": (lambda xp, x: xp.maximum(x, x), [0, 1, 2], [1, 1, 1]),
    "max": (lambda xp, x: xp.max(x), [2, 1, 2], [0.5, 0, 0.5]),
    "min": (lambda xp, x: xp.min(x), [2, 2, 2], [THIRD, THIRD, THIRD]),
    "max_along_an_axis": (lambda xp, x: xp.max(x[None], axis=1), [2, 1, 2], [0.5, 0, 0.5]),
    "min_along_an_axis": (lambda xp, x: xp.min(x[None], axis=1), [1, 1, 2], [0.5, 0.5, 0]),
    "norm": (lambda xp, x: xp.linalg.vector_norm(x), [0, 0, 0], [0, 0, 0]),
    "norm_elsewhere": (lambda xp, x: xp.linalg.vector_norm(x), [3, 0, 4], [0.6, 0, 0.8]),
    "norm_1": (lambda xp, x: xp.linalg.vector_norm(x, ord=1), [-3, 0, 4], [-1, 0, 1]),
    "norm_3": (lambda xp, x: xp.linalg.vector_norm(x, ord=3), [0, 0, 0], [0, 0, 0]),
    "norm_inf": (lambda xp, x: xp.linalg.vector_norm(x, ord=np.inf), [0, 0, 0], [0, 0, 0]),
    "norm_by_row": (
        lambda xp, x: xp.linalg.vector_norm(x[:, None], axis=1),
        [-2, 0, 2],
        [-1, 0, 1],
    ),
    "matrix_norm": (lambda xp, x: xp.linalg.matrix_norm(x[None]), [0, 0, 0], [0, 0, 0]),
    "hypot": (lambda xp, x: xp.hypot(x, x * 0.75), [-4, 0, 4], [-1.25, 0, 1.25]),
    "std": (lambda xp, x: xp.std(x), [3, 3, 3], [0, 0, 0]),
    "std_with_a_rounded_mean": (lambda xp, x: xp.std(x), [0.1, 0.1, 0.1], [0, 0, 0]),
    "std_elsewhere": (lambda xp, x: xp.std(x, correction=1), [1, 2, 3], [-0.5, 0, 0.5]),
    "sqrt": (lambda xp, x: xp.sqrt(x), [0, 1, 4], [np.inf, 0.5, 0.25]),
}


@pytest.mark.parametrize("kink", KINKS)
def test_both_modes_follow_the_table(engine, kink):
    function, point, expected = KINKS[kink]
    xp, x, direction = engine.xp, engine.array(point), [1, 10, 100]

    def total(x):
        return xp.sum(function(xp, x))

    with np.errstate(divide="ignore", invalid="ignore"):
        value, gradient = gv.value_and_grad(total)(x)
        tangent = gv.jvp(total, (x,), (engine.array(direction),))[1]
        assert_close(value, total(x))
    engine.assert_close(gradient, expected, atol=1e-15)
    engine.assert_close(tangent, np.dot(expected, direction), atol=1e-15)


@every_mix(2)
def test_a_kink_has_the_same_slope_at_second_order(engine, modes):
    xp = engine.xp
    for kinked in (xp.abs, gv.nn.relu, lambda x: xp.clip(x, 0.0, 1.0)):
        second = differentiate(lambda x, kinked=kinked: x * kinked(x), modes)
        engine.assert_close(second(engine.array(0.0)), 0)


@pytest.mark.parametrize("point", [[3, 0], [2, 2]])
def test_smooth_points_of_a_length_keep_their_curvature(engine, point):
    xp, length = engine.xp, np.linalg.norm(point)
    expected = (np.eye(2) - np.outer(point, point) / length**2) / length
    for f in (xp.linalg.vector_norm, lambda x: xp.hypot(x[0], x[1])):
        engine.assert_close(gv.hessian(f)(engine.array(point)), expected, atol=1e-15)
