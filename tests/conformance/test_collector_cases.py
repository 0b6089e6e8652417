"""Collectors give the same sums on every engine, and each starts from zero."""

import numpy as np
import pytest

import gradvalve as gv
from support.modes import differentiate, every_mix

mutable_engines = pytest.mark.parametrize("engine", ["numpy", "torch"], indirect=True)


def test_four_collectors_in_turn_agree(engine):
    x = engine.trainable([0, 1, 2, 3])
    for _ in range(4):
        with gv.GradientCollector(x) as collector:
            loss = collector.collect(lambda x: 2 * (x @ x))
        engine.assert_close(loss, 28)
        engine.assert_close(collector.grads[x], [0, 4, 8, 12])


@mutable_engines
def test_four_backward_passes_in_turn_agree(engine):
    x = engine.trainable([0, 1, 2, 3])
    for _ in range(4):
        with gv.GradientCollector(x) as collector:
            collector.backward(2 * (x @ x))
        engine.assert_close(collector.grads[x], [0, 4, 8, 12])


def test_calls_in_one_collector_add_up(engine):
    handed_out = []
    with gv.GradientCollector({"a": engine.trainable(1.0)}) as collector:
        for _ in range(3):
            collector.collect(lambda params: 2 * params["a"])
            handed_out.append(collector.grads)
    for grads, expected in zip(handed_out, [2, 4, 6], strict=True):
        engine.assert_close(grads["a"], expected)


def test_zero_clears_nan(engine):
    params = {"a": engine.trainable(1.0)}
    with gv.GradientCollector(params) as collector:
        collector.collect(lambda params: np.nan * params["a"])
        engine.assert_close(collector.grads["a"], np.nan)
        collector.zero()
        collector.params = params
        collector.collect(lambda params: 3 * params["a"])
    engine.assert_close(collector.grads["a"], 3)


def test_an_unused_parameter_gets_zeros(engine):
    params = {"a": engine.trainable(1.0), "b": engine.trainable([1, 2])}
    with gv.GradientCollector(params) as collector:
        collector.collect(lambda params: 2 * params["a"])
    engine.assert_close(collector.grads["b"], [0, 0])
    engine.assert_close(gv.grad(lambda a, b: 2 * a, 1)(params["a"], params["b"]), [0, 0])


@every_mix(2)
def test_the_second_derivative_of_a_line_is_zero(engine, modes):
    engine.assert_close(differentiate(lambda x: 3 * x, modes)(engine.array(2.0)), 0)


def _tied_loss(params):
    return params["a"] * params["b"] ** 2


@mutable_engines
def test_a_tied_parameter_is_summed_counted_and_updated_once(engine):
    shared = engine.trainable(3.0)
    params = {"a": shared, "b": shared}
    with gv.GradientCollector(params) as collector:
        collector.backward(_tied_loss(params))
    for grads in (collector.grads, gv.grad(_tied_loss)(params)):
        engine.assert_close(grads["a"], 27)
        engine.assert_close(grads["b"], 27)
        engine.assert_close(grads.norm(), 27)
    gv.optim.SGD(params, lr=0.1).step(collector.grads)
    assert engine.numpy(shared) == pytest.approx(0.3)


def test_a_plain_array_found_twice_is_two_values(engine):
    shared = engine.array(3.0)
    grads = gv.grad(_tied_loss)({"a": shared, "b": shared})
    engine.assert_close(grads["a"], 9)
    engine.assert_close(grads["b"], 18)


def test_equal_gradients_share_no_buffer(engine):
    params = {"x": engine.trainable([0, 0]), "y": engine.trainable([0, 0])}
    weights = engine.array([1, 2])
    with gv.GradientCollector(params) as collector:
        collector.collect(lambda p: engine.xp.sum((p["x"] + p["y"]) * weights))
    grads = collector.grads
    grads["x"] *= 0.5
    engine.assert_close(grads["x"], [0.5, 1])
    engine.assert_close(grads["y"], [1, 2])


@every_mix(2)
def test_nested_derivatives_keep_their_perturbations_apart(engine, modes):
    inner, outer = modes

    def f(x):
        return x * inner(lambda y: x * y + y * y)(engine.array(1.0))

    engine.assert_close(outer(f)(engine.array(3.0)), 8)


@every_mix(1)
def test_a_captured_array_is_a_constant_even_if_it_is_the_argument(engine, modes):
    w = engine.trainable(3.0)
    engine.assert_close(differentiate(lambda a: a * w, modes)(w), 3)


def test_weights_give_the_weighted_mean_and_weight_zero_hides_nan(engine):
    with gv.GradientCollector({"a": engine.trainable(1.0)}) as collector:
        for slope, weight in [(2.0, 3.0), (np.nan, 0.0), (10.0, 1.0)]:
            collector.collect(lambda params, slope: slope * params["a"], slope, weight=weight)
    engine.assert_close(collector.grads["a"], 16)
    engine.assert_close(collector.mean()["a"], 4)


def test_the_sum_carries_across_blocks_only_when_asked(engine):
    params = {"a": engine.trainable(1.0)}
    for accumulate, expected in [(False, 2), (True, 6)]:
        collector = gv.GradientCollector(params, accumulate=accumulate)
        for _ in range(3):
            collector.params = params
            with collector:
                collector.collect(lambda params: 2 * params["a"])
        engine.assert_close(collector.grads["a"], expected)


def test_a_call_that_raises_leaves_the_sum(engine):
    with gv.GradientCollector({"a": engine.trainable([1, 2])}) as collector:
        collector.collect(lambda params: params["a"] @ params["a"])
        with pytest.raises(gv.GradvalveError, match="scalar"):
            collector.collect(lambda params: params["a"] * 2)
    engine.assert_close(collector.grads["a"], [2, 4])
