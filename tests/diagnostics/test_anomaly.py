import numpy as np
import pytest

import gradvalve as gv


def singular(x):
    hidden = x * 2
    root = gv.namespace(x).sqrt(hidden)
    return (root * 3).sum()


AT_THE_ROOT = rf"test_anomaly.py:{singular.__code__.co_firstlineno + 2}\n +root = "


@pytest.mark.parametrize("wrap", [lambda f: f, gv.jit])
def test_the_line_that_made_the_first_bad_gradient_is_named(engine, wrap):
    gradient = wrap(gv.grad(singular))
    good, bad = engine.array([2.0, 2.0]), engine.array([0.0, 2.0])
    with gv.detect_anomaly():
        engine.assert_close(gradient(good), [1.5, 1.5])
        with pytest.raises(gv.NonFiniteError, match=AT_THE_ROOT):
            gradient(bad)
    engine.assert_close(gv.grad(singular)(bad), [np.inf, 1.5])


@pytest.mark.parametrize("engine", ["numpy", "torch"], indirect=True)
def test_a_collector_keeps_its_sum_and_learns_the_op(engine):
    weight = engine.trainable([0.0, 2.0])
    with gv.GradientCollector(weight) as collector:
        collector.backward(weight.sum())
        early = singular(weight)
        with gv.detect_anomaly():
            with pytest.raises(gv.NonFiniteError, match=f"(?i)sqrt.*{AT_THE_ROOT}"):
                collector.backward(singular(weight))
            with pytest.raises(gv.NonFiniteError, match="around the forward pass"):
                collector.backward(early)
    engine.assert_close(collector.grads[weight], [1, 1])


def test_an_infinite_value_with_a_finite_gradient_is_no_anomaly(engine):
    mask = engine.array([0.0, -np.inf])
    with gv.detect_anomaly():
        gradient = gv.grad(lambda x: engine.xp.exp(x + mask).sum())(engine.array([0.0, 0.0]))
    engine.assert_close(gradient, [1, 0])


@pytest.mark.parametrize("wrap", [gv.vmap, gv.jit])
def test_it_also_works_inside_the_built_in_vmap_and_jit(wrap):
    def gradient(x):
        with gv.detect_anomaly():
            return gv.grad(singular)(x)

    np.testing.assert_allclose(wrap(gradient)(np.array([2.0, 2.0])), 1.5)
    with pytest.raises(gv.NonFiniteError, match=AT_THE_ROOT):
        wrap(gradient)(np.array([2.0, 0.0]))


@pytest.mark.parametrize("wrap", [lambda f: f, gv.checkpoint])
@pytest.mark.parametrize(
    ("data", "cause"),
    [(-1.0, r"made by log, .*\n +logged = "), (np.nan, r"operand of multiply, .*\n +scaled = ")],
)
def test_a_nan_from_the_forward_pass_is_traced_to_its_line(wrap, data, cause):
    def loss(weight):
        scaled = weight * np.array([1.0, data])
        logged = np.log(scaled)
        passed = gv.clip_gradient(logged + 1, max_value=5)
        return np.sum(passed**2)

    with (
        np.errstate(invalid="ignore"),
        gv.detect_anomaly(),
        pytest.raises(gv.NonFiniteError, match=f"(?s)in square.*{cause}"),
    ):
        gv.grad(wrap(loss))(2.0)


def test_a_mask_that_has_done_its_work_is_not_blamed():
    def loss(x):
        return np.sum(np.sqrt(np.exp(x + np.array([0.0, -np.inf]))))

    with gv.detect_anomaly(), pytest.raises(gv.NonFiniteError, match="in sqrt") as raised:
        gv.grad(loss)(1.0)
    assert "forward pass" not in str(raised.value)
