"""What the built-in engine promises beyond the frameworks, eagerly and compiled."""

import gc

import numpy as np
import pytest

import gradvalve as gv
from support.engines import assert_close
from support.modes import differentiate, every_mix

# The branch that is not taken still overflows or leaves its domain, as it does in plain NumPy.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["eager", "jit"])
def run(request):
    """Calls a function on arrays."""

    def call(f, *values):
        return (gv.jit(f) if request.param == "jit" else f)(*map(np.array, values))

    return call


def test_an_operand_overwritten_before_the_sweep_keeps_its_old_values(run):
    def gradient(x):
        factors = np.array([2.0, 3.0])
        _, pullback = gv.vjp(lambda x: np.sum(x * factors), x)
        factors[:] = 100
        return pullback(1.0)[0]

    assert_close(run(gradient, [1.0, 1.0]), [2, 3])


def test_an_operand_overwritten_before_backward_keeps_its_old_values(run):
    x = gv.Variable(np.ones(2))

    def gradient():
        factors = np.array([2.0, 3.0])
        with gv.GradientCollector(x) as collector:
            loss = np.sum(x * factors)
            factors[:] = 100
            collector.backward(loss)
        return collector.grads[x]

    assert_close(run(gradient), [2, 3])


def test_a_value_kept_from_an_earlier_gradient_is_a_constant(run):
    def twice(first, second):
        kept = []
        gv.grad(lambda x: kept.append(x) or x * x)(first)
        return gv.grad(lambda y: kept[0] * y)(second)

    assert_close(run(twice, 3.0, 5.0), 3)


def test_a_long_chain_is_swept_and_dropped_without_recursion(run):
    def chain(x):
        for _ in range(100_000):
            x = x + 1.0
        return x

    def gradient(x):
        gv.vjp(chain, x)
        gc.collect()
        return gv.grad(chain)(x)

    assert_close(run(gradient, 0.0), 1)


@every_mix(1)
def test_the_branch_not_taken_makes_no_nan(run, modes):
    assert_close(run(differentiate(lambda x: np.where(x > 0, np.sqrt(x), 0), modes), -4.0), 0)
    softplus = differentiate(lambda x: np.where(x > 20, x, np.log1p(np.exp(x))), modes)
    assert_close(run(softplus, 800.0), 1)


def test_an_element_not_used_makes_no_nan(run):
    assert_close(run(gv.grad(lambda v: np.sqrt(v)[1]), [0.0, 4.0]), [0, 0.25])


def test_a_masked_nan_target_makes_no_nan(run):
    gradient = gv.grad(lambda p, y: np.sum(np.where(np.isnan(y), 0, (p - y) ** 2)))
    assert_close(run(gradient, [1.0, 1.0], [np.nan, 3.0]), [0, -4])


def test_impossible_events_in_log_space_get_zero(run):
    gradient = gv.grad(lambda v: np.logaddexp(np.logaddexp(v[0], v[1]), v[2]))
    assert_close(run(gradient, [-np.inf, -np.inf, 1.0]), [0, 0, 1])


def test_the_mixed_derivative_of_a_power_at_exponent_zero(run):
    assert_close(run(gv.grad(gv.grad(lambda x, y: x**y), 1), 2.0, 0.0), 0.5)


@every_mix(2)
def test_powers_that_have_become_constant_are_flat_at_zero(run, modes):
    assert_close(run(differentiate(lambda x: x**0.0, modes[:1]), 0.0), 0)
    assert_close(run(differentiate(lambda x: x**1.0, modes), 0.0), 0)


@every_mix(2)
def test_softplus_keeps_its_curvature(run, modes):
    second = differentiate(gv.nn.softplus, modes)
    assert_close(run(second, 0.0), 0.25)
    assert_close(run(second, 40.0), np.exp(-40) / (1 + np.exp(-40)) ** 2)


@pytest.mark.parametrize("value", [0.1, 3.0])
def test_the_deviation_of_equal_values_is_flat(run, value):
    assert_close(run(gv.grad(np.std), [value] * 3), [0, 0, 0])


def test_only_the_last_write_to_an_index_counts(run):
    def f(v):
        out = np.zeros_like(v)
        out[[0, 0]] = v
        return np.sum(out)

    assert_close(run(gv.grad(f), [1.0, 2.0]), [0, 1])


def test_a_wider_operand_does_not_widen_the_gradient(run):
    gradient = run(gv.grad(lambda x: np.sum(x * np.array([2.0, 3.0]))), np.ones(2, "float32"))
    assert gradient.dtype == np.float32
    assert_close(gradient, [2, 3])
