"""Valves keep every bit on the way forward, and do the same on the way back on every engine."""

import numpy as np
import pytest
import scipy.special

import gradvalve as gv
from support.engines import assert_same_bits
from support.modes import differentiate, every_mix, forward, reverse, taylor

IDENTITIES = {
    "stop": gv.stop_gradient,
    "scale": lambda x: gv.scale_gradient(x, 0.3),
    "scale_by_zero": lambda x: gv.scale_gradient(x, 0.0),
    "reverse": gv.reverse_gradient,
    "clip_by_value": lambda x: gv.clip_gradient(x, max_value=1.0),
    "clip_by_norm": lambda x: gv.clip_gradient(x, max_norm=1.0),
    "map": lambda x: gv.map_gradient(x, lambda head: 2 * head),
    "straight_through": lambda x: gv.straight_through(x, -x),
    "custom": gv.custom_gradient(lambda x: x, vjp=lambda head, out, x: (head,)),
}
REVERSE_ONLY = ["clip_by_value", "clip_by_norm", "map", "custom"]


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
@pytest.mark.parametrize("valve", IDENTITIES)
def test_values_pass_bit_for_bit(engine, valve, dtype):
    awkward = [np.inf, -np.inf, np.nan, -0.0, np.finfo(dtype).smallest_subnormal]
    x = engine.array([*(np.arange(1, 1001) / 10), *awkward], dtype)
    assert_same_bits(IDENTITIES[valve](x), x)
    assert_same_bits(gv.vjp(IDENTITIES[valve], x)[0], x)


@pytest.mark.parametrize("valve", IDENTITIES)
def test_half_precision_gradients_keep_their_dtype(engine, valve):
    x = engine.array([1, 2], "float16")
    (gradient,) = gv.vjp(IDENTITIES[valve], x)[1](x)
    assert gradient.dtype == x.dtype


def test_straight_through_survives_large_and_infinite_input(engine):
    xp, x = engine.xp, engine.array([1e8, np.inf], "float32")
    out, pullback = gv.vjp(lambda x: gv.straight_through(xp.sign(x), x), x)
    engine.assert_close(out, [1, 1])
    engine.assert_close(pullback(xp.ones_like(x))[0], [1, 1])


@every_mix(2, (reverse, forward, taylor))
def test_reversal_applies_at_each_order(engine, modes):
    def f(x):
        return gv.reverse_gradient(x) ** 3

    engine.assert_close(differentiate(f, modes[:1])(engine.array(2.0)), -12)
    engine.assert_close(differentiate(f, modes)(engine.array(2.0)), 12)


@every_mix(2, (reverse, forward, taylor))
def test_a_scale_on_the_output_applies_once(engine, modes):
    second = differentiate(lambda x: gv.scale_gradient(x**3, -0.5), modes)
    engine.assert_close(second(engine.array(3.0)), -9)


@every_mix(3)
def test_a_scale_on_the_input_is_cubed_at_third_order(engine, modes):
    third = differentiate(lambda x: gv.scale_gradient(x, -0.5) ** 4, modes)
    engine.assert_close(third(engine.array(3.0)), 24 * 3 * (-0.5) ** 3)


@every_mix(2, (reverse, forward, taylor))
def test_stop_and_straight_through_hold_at_second_order(engine, modes):
    x = engine.array(2.4)
    engine.assert_close(differentiate(lambda x: x**3 * gv.stop_gradient(x), modes)(x), 6 * 2.4**2)

    def rounded_cube(x):
        return gv.straight_through(engine.xp.round(x), x * x) ** 3

    # With y = 2, y' = 2x and y'' = 2, this is 6 y y'^2 + 3 y^2 y''.
    engine.assert_close(differentiate(rounded_cube, modes)(x), 12 * 4.8**2 + 24)


@pytest.mark.parametrize("engine", ["jax"], indirect=True)
@every_mix(2)
def test_a_scale_inside_scan_applies_at_each_order(engine, modes):
    import jax

    def f(x):
        return jax.lax.scan(lambda c, _: (gv.scale_gradient(c, -0.5) ** 4, None), x, length=1)[0]

    engine.assert_close(differentiate(f, modes)(engine.array(3.0)), 27)


def test_compiling_keeps_a_clip(engine):
    compiled = gv.jit(gv.grad(lambda x: 5 * gv.clip_gradient(x, max_value=2)))
    engine.assert_close(compiled(engine.array(1.0)), 2)


def test_per_example_gradients_are_reversed(engine):
    per_example = gv.vmap(gv.grad(lambda x: gv.reverse_gradient(x) ** 2))
    engine.assert_close(per_example(engine.array([1, 2])), [-2, -4])


@pytest.mark.parametrize("engine", ["torch"], indirect=True)
def test_an_in_place_op_may_follow_a_valve(engine):
    x = engine.trainable(2.0)
    gv.reverse_gradient(x).relu_().backward()
    engine.assert_close(x.grad, -1)


def test_a_changing_scale_compiles_once(engine):
    compiled = gv.jit(gv.grad(lambda x, scale: gv.scale_gradient(x, scale)))
    for scale in (1.0, 0.25, 0.0):
        engine.assert_close(compiled(engine.array(3.0), scale), scale)
    assert compiled.compilations == 1


def test_a_scale_broadcasts_and_gets_no_gradient(engine):
    def f(x, scale):
        return engine.xp.sum(gv.scale_gradient(x, scale))

    by_x, by_scale = gv.grad(f, (0, 1))(engine.array(np.ones((2, 2))), engine.array([[1], [0.5]]))
    engine.assert_close(by_x, [[1, 1], [0.5, 0.5]])
    engine.assert_close(by_scale, [[0], [0]])


def test_scale_zero_stops_an_infinite_gradient_or_tangent(engine):
    x, infinite = engine.array([1, 2]), engine.array([np.inf, np.inf])
    for scale, expected in [(0.0, [0, 0]), (engine.array([0, 2]), [0, np.inf])]:

        def valve(x, scale=scale):
            return gv.scale_gradient(x, scale)

        engine.assert_close(gv.vjp(valve, x)[1](infinite)[0], expected)
        engine.assert_close(gv.jvp(valve, (x,), (infinite,))[1], expected)


def test_the_norm_is_clipped_over_the_whole_tree(engine):
    def f(params):
        clipped = gv.clip_gradient(params, max_norm=1.0)
        return 3 * clipped["a"] + 4 * clipped["b"]

    grads = gv.grad(f)(
        {"a": engine.array(1.0), "b": engine.array(1.0), "unused": engine.array(1.0)}
    )
    engine.assert_close(grads.flatten(), [0.6, 0.8, 0])


def test_a_clip_under_vmap_clips_each_example_by_its_own_norm(engine):
    xp, rows = engine.xp, engine.array([[3, 4], [0.3, 0.4]])

    def f(x):
        return xp.sum(gv.clip_gradient(x, max_norm=1.0) ** 2) / 2

    expected = [[0.6, 0.8], [0.3, 0.4]]
    engine.assert_close(gv.vmap(gv.grad(f))(rows), expected)
    engine.assert_close(gv.grad(lambda rows: xp.sum(gv.vmap(f)(rows)))(rows), expected)


def test_a_map_sees_the_summed_gradient_once(engine):
    seen = []

    def spy(head):
        seen.append(float(head))
        return head * head

    def f(x):
        y = gv.map_gradient(x, spy)
        return 2 * y + 3 * y

    engine.assert_close(gv.grad(f)(engine.array(1.0)), 25)
    assert seen == [5]


def test_a_map_may_use_a_value_that_is_being_differentiated(engine):
    def f(x):
        return 3 * gv.map_gradient(x, lambda head: head * x)

    engine.assert_close(gv.grad(f)(engine.array(2.0)), 6)
    engine.assert_close(gv.grad(gv.grad(f))(engine.array(2.0)), 3)


def test_a_map_applies_again_in_the_second_sweep(engine):
    def f(x):
        return gv.map_gradient(x, lambda head: 3 * head) ** 3

    engine.assert_close(gv.grad(gv.grad(f))(engine.array(2.0)), 9 * 12)


@pytest.mark.parametrize("valve", REVERSE_ONLY)
@pytest.mark.parametrize("mode", [forward, taylor])
def test_a_rule_for_reverse_mode_alone_refuses_forward_mode(engine, valve, mode):
    with pytest.raises(gv.NotDifferentiableError, match="_gradient"):
        mode(IDENTITIES[valve])(engine.array(1.0))


@every_mix(2, (reverse, forward, taylor))
def test_custom_rules_serve_every_order_of_an_opaque_function(engine, modes):
    def opaque_expit(x):
        return engine.array(scipy.special.expit(float(x)))

    expit = gv.custom_gradient(
        opaque_expit,
        vjp=lambda head, out, x: (head * out * (1 - out),),
        jvp=lambda tangents, out, x: tangents[0] * out * (1 - out),
    )
    y = scipy.special.expit(0.7)
    engine.assert_close(differentiate(expit, modes)(engine.array(0.7)), y * (1 - y) * (1 - 2 * y))


def test_a_custom_rule_takes_several_arguments_and_wins_over_the_function(engine):
    product = gv.custom_gradient(
        lambda a, b: a * b, vjp=lambda head, out, a, b: (10 * head * b, head * out)
    )
    by_a, by_b = gv.grad(product, (0, 1))(engine.array(2.0), engine.array(3.0))
    engine.assert_close(by_a, 30)
    engine.assert_close(by_b, 6)


def test_a_custom_rule_under_vmap_sums_over_the_batch_for_a_shared_argument(engine):
    product = gv.custom_gradient(
        lambda w, x: w * x, vjp=lambda head, out, w, x: (10 * head * x, head * w)
    )

    def f(w):
        return engine.xp.sum(gv.vmap(product, in_axes=(None, 0))(w, engine.array([1, 2])))

    engine.assert_close(gv.grad(f)(engine.array(5.0)), 30)


def test_valves_take_trees_and_pass_other_leaves_through(engine):
    steps = engine.array([1, 2], "int64")

    def f(x):
        out = gv.reverse_gradient({"x": [x], "steps": steps, "name": "a", "none": None}, 2.0)
        assert (out["name"], out["none"]) == ("a", None)
        assert_same_bits(out["steps"], steps)
        return out["x"][0]

    engine.assert_close(gv.grad(f)(engine.array(1.0)), -2)
