"""Higher orders, derivatives by the head, and products and indices at awkward points."""

import pytest

import gradvalve as gv
from support.modes import differentiate, every_mix, reverse


@pytest.mark.parametrize(("order", "expected"), [(1, -0.25), (2, 0.25), (3, -0.375), (4, 0.75)])
def test_reciprocal_has_every_order(engine, order, expected):
    reciprocal, x = engine.xp.reciprocal, engine.array(2.0)
    engine.assert_close(differentiate(reciprocal, [reverse] * order)(x), expected)
    engine.assert_close(gv.derivative(reciprocal, order)(x), expected)


@pytest.mark.parametrize(
    ("name", "by_x", "by_head"),
    [("reciprocal", [0, -0.03125], [-0.25, -0.0625]), ("abs", [0, 0], [1, -1])],
)
def test_a_pullback_is_differentiable_even_at_a_zero_head(engine, name, by_x, by_head):
    def pulled_back(x, head):
        return engine.xp.sum(gv.vjp(getattr(engine.xp, name), x)[1](head)[0])

    gradients = gv.grad(pulled_back, (0, 1))(engine.array([2, -4]), engine.array([0, 1]))
    engine.assert_close(gradients[0], by_x)
    engine.assert_close(gradients[1], by_head)


@every_mix(2)
def test_second_derivatives_are_right_where_the_head_is_zero(engine, modes):
    for f in (lambda x: (1 / x - 1) ** 2, lambda x: (engine.xp.abs(x) - 1) ** 2):
        engine.assert_close(differentiate(f, modes)(engine.array(1.0)), 2)


def test_a_product_with_a_zero_factor(engine):
    engine.assert_close(gv.grad(engine.xp.prod)(engine.array([2, 0, 5])), [0, 10, 0])


def test_a_running_product_with_a_zero_factor(engine):
    gradient = gv.grad(lambda v: engine.xp.sum(engine.xp.cumulative_prod(v)))
    engine.assert_close(gradient(engine.array([3, 0, 2])), [1, 9, 0])


def test_repeated_indices_add_up(engine):
    indices, weights = engine.array([0, 0, 2], "int64"), engine.array([1, 2, 4])
    gradient = gv.grad(lambda v: engine.xp.sum(v[indices] * weights))
    engine.assert_close(gradient(engine.array([1, 1, 1])), [3, 0, 4])


def test_where_sums_over_what_it_broadcast(engine):
    xp, chosen = engine.xp, engine.array([True, True, False], "bool")
    gradient = gv.grad(lambda v: xp.sum(xp.where(chosen, v, engine.array([0, 0, 0]))))
    engine.assert_close(gradient(engine.array([2])), [2])
