"""Transforms nest in any order, around valves and inside collectors.

Every transform is cast as a map from scalar functions to scalar functions, of which some take one
derivative and the others none. The function has a scale on its input, so a nesting that loses the
valve, or applies it twice, is off by a power of that scale.
"""

import itertools
import math

import pytest

import gradvalve as gv
from support.modes import forward, reverse, taylor

SCALE, POINT = -0.5, 0.7


def pullback(f):
    return lambda x: gv.vjp(f, x)[1](gv.namespace(x).ones_like(x))[0]


def collector(f):
    def collected(x):
        with gv.GradientCollector([x]) as open_collector:
            open_collector.collect(lambda params: f(params[0]))
        return open_collector.grads[0]

    return collected


def vmap(f):
    return lambda x: gv.vmap(f)(gv.namespace(x).stack([2 * x, x]))[1]


def hvp(f):
    return lambda x: gv.hvp(f, x, gv.namespace(x).ones_like(x))


ORDERS = {
    reverse: 1,
    forward: 1,
    taylor: 1,
    pullback: 1,
    collector: 1,
    gv.jacobian: 1,
    gv.hessian: 2,
    hvp: 2,
    vmap: 0,
    gv.checkpoint: 0,
    gv.jit: 0,
}
PAIRS = list(itertools.product(ORDERS, repeat=2))
TRIPLES = [
    *itertools.permutations([reverse, forward, vmap]),
    *itertools.permutations([reverse, gv.checkpoint, gv.jit]),
    (gv.checkpoint, reverse, reverse),
    (reverse, gv.checkpoint, reverse),
    (vmap, reverse, vmap),
]


def valved(x):
    return gv.namespace(x).sin(gv.scale_gradient(x, SCALE))


def expected_derivative(order):
    return SCALE**order * math.sin(POINT + order * math.pi / 2)


def inside_out(transforms):
    return "-".join(transform.__name__ for transform in transforms)


@pytest.mark.parametrize("transforms", PAIRS + TRIPLES, ids=inside_out)
def test_transforms_nest(engine, transforms):
    f = valved
    for transform in transforms:
        f = transform(f)
    order = sum(ORDERS[transform] for transform in transforms)
    engine.assert_close(f(engine.array(POINT)), expected_derivative(order))


@pytest.mark.parametrize("engine", ["numpy", "torch"], indirect=True)
@pytest.mark.parametrize("transform", ORDERS, ids=lambda transform: transform.__name__)
def test_backward_sees_through_a_transform_to_a_captured_parameter(engine, transform):
    w = engine.trainable(3.0)
    with gv.GradientCollector(w) as outer:
        outer.backward(w * transform(lambda x: w * valved(x))(engine.array(POINT)))
    # A collector hands out detached gradients, so only the outer factor counts.
    factor = 3 if transform is collector else 6
    engine.assert_close(outer.grads[w], factor * expected_derivative(ORDERS[transform]))


@pytest.mark.parametrize("wrapper", [vmap, gv.checkpoint, gv.jit], ids=lambda f: f.__name__)
@pytest.mark.parametrize(
    ("valve", "expected"),
    [
        (gv.stop_gradient, 0),
        (gv.reverse_gradient, -5),
        (lambda x: gv.clip_gradient(x, max_value=2.0), 2),
        (lambda x: gv.map_gradient(x, lambda head: head * head), 25),
        (lambda x: gv.straight_through(x, 3 * x), 15),
        (gv.custom_gradient(lambda x: x, vjp=lambda head, out, x: (head * x,)), 5 * POINT),
    ],
    ids=["stop", "reverse", "clip", "map", "straight_through", "custom"],
)
def test_every_valve_holds_on_either_side_of_a_wrapper(engine, wrapper, valve, expected):
    def f(x):
        return 5 * valve(x)

    engine.assert_close(gv.grad(wrapper(f))(engine.array(POINT)), expected)
    engine.assert_close(wrapper(gv.grad(f))(engine.array(POINT)), expected)


def test_a_gradient_goes_through_an_inner_step(engine):
    def after_one_step(rate, params):
        stepped = gv.apply_updates(params, gv.grad(lambda p: p["w"] ** 2)(params) * -rate)
        return stepped["w"] ** 2

    # The loss is (w (1 - 2 rate))^2.
    by_rate, by_params = gv.grad(after_one_step, (0, 1))(
        engine.array(0.1), {"w": engine.array(3.0)}
    )
    engine.assert_close(by_rate, -4 * 9 * 0.8)
    engine.assert_close(by_params["w"], 2 * 3 * 0.8**2)
