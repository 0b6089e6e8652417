"""Seeded random programs of ops and valves have the same derivatives on all three engines.

PyTorch and JAX differentiate their own arrays, so each engine is an oracle for the other two.
"""

import random

import numpy as np
import pytest

import gradvalve as gv
from support.engines import assert_close

STEPS = 12


def _soft_sign(x):
    return x / (1 + x * x)


_with_both_rules = gv.custom_gradient(
    _soft_sign,
    vjp=lambda head, out, x: (head * (out + _soft_sign(2 * x)),),
    jvp=lambda tangents, out, x: tangents[0] * (out + _soft_sign(2 * x)),
)
_with_reverse_rule = gv.custom_gradient(
    lambda a, b: a * b, vjp=lambda head, out, a, b: (head * out, _soft_sign(head) * a)
)


def _clip_together(xp, a, b, c):
    first, second = gv.clip_gradient((a, b), max_norm=c)
    return first * xp.cos(second)


# Each step maps two vectors of three, and a number between 0.2 and 1, to another such vector.
OPS = [
    lambda xp, a, b, c: a + c * b,
    lambda xp, a, b, c: a * b,
    lambda xp, a, b, c: a / (c + b * b),
    lambda xp, a, b, c: xp.sin(a) - b,
    lambda xp, a, b, c: xp.tanh(a * c),
    lambda xp, a, b, c: xp.exp(-a * a) + xp.log(c + b * b),
    lambda xp, a, b, c: xp.sqrt(c + xp.abs(a)),
    lambda xp, a, b, c: xp.maximum(a, b),
    lambda xp, a, b, c: xp.clip(a, -c, c) + gv.nn.relu(b),
    lambda xp, a, b, c: xp.where(a > c, xp.sin(b), a * a),
    lambda xp, a, b, c: a * xp.mean(b) + xp.max(b),
    lambda xp, a, b, c: xp.flip(a) * xp.tanh(a @ b),
    lambda xp, a, b, c: gv.nn.softmax(a, axis=-1) * b,
]
VALVES_IN_BOTH_MODES = [
    lambda xp, a, b, c: gv.stop_gradient(a) * b,
    lambda xp, a, b, c: gv.scale_gradient(a, c),
    lambda xp, a, b, c: gv.scale_gradient(a, b),
    lambda xp, a, b, c: gv.reverse_gradient(a, c),
    lambda xp, a, b, c: gv.straight_through(xp.round(4 * a + c) / 4, xp.sin(b)),
    lambda xp, a, b, c: _with_both_rules(a),
]
VALVES_IN_REVERSE_MODE = [
    lambda xp, a, b, c: gv.clip_gradient(a, max_value=c),
    _clip_together,
    lambda xp, a, b, c: gv.map_gradient(a, xp.tanh),
    lambda xp, a, b, c: _with_reverse_rule(a, b),
]


def random_program(seed, valves):
    """A function of a vector that uses every one of `valves`, in a random order among ops."""
    generator = random.Random(seed)
    steps = [*valves, *generator.choices(OPS, k=STEPS)]
    generator.shuffle(steps)
    plan = [
        (step, generator.randrange(count + 1), generator.uniform(0.2, 1))
        for count, step in enumerate(steps)
    ]

    def program(x):
        xp, values = gv.namespace(x), [x]
        for step, other, number in plan:
            # Mixing in the input keeps a stop from cutting off all that came before it.
            result = step(xp, values[-1], values[other], number)
            values.append(xp.sin(result + 0.5 * values[-1]) + 0.25 * x)
        return xp.sum(values[-1] * values[-1])

    return program


def in_reverse_mode(program, x, direction):
    def slope(x):
        value, gradient = gv.value_and_grad(program)(x)
        return gradient @ direction, (value, gradient)

    second, (value, first) = gv.grad(slope, has_aux=True)(x)
    return value, first, second


def in_forward_mode(program, x, direction):
    first, second = gv.jvp(gv.grad(program), (x,), (direction,))
    by_jvp = gv.grad(lambda x: gv.jvp(program, (x,), (direction,))[1])(x)
    return first, second, by_jvp, gv.derivative(program, 2)(x, direction)


def _compare(engines, derivatives, program, seed):
    import jax

    point, direction = np.random.default_rng(seed).normal(size=(2, 3))
    # JAX then runs primitives that it has already compiled, and not a new derivative of each op.
    with jax.disable_jit():
        results = {
            name: derivatives(program, engine.array(point), engine.array(direction))
            for name, engine in engines.items()
        }
    for expected in results["numpy"]:
        assert np.all(np.isfinite(expected))
        assert np.max(np.abs(expected)) > 1e-6, "so small a result would agree whatever was wrong"
    for name in ("torch", "jax"):
        for actual, expected in zip(results[name], results["numpy"], strict=True):
            assert_close(actual, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("seed", range(8))
def test_all_seven_valves_agree_in_reverse_mode(engines, seed):
    program = random_program(seed, VALVES_IN_BOTH_MODES + VALVES_IN_REVERSE_MODE)
    _compare(engines, in_reverse_mode, program, seed)


@pytest.mark.parametrize("seed", range(100, 103))
def test_valves_with_a_forward_rule_agree_in_mixed_modes(engines, seed):
    _compare(engines, in_forward_mode, random_program(seed, VALVES_IN_BOTH_MODES), seed)
