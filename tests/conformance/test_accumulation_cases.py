"""Micro-batches, long sums, clipping and sparse rows, on each engine."""

import math

import pytest

import gradvalve as gv


@pytest.mark.parametrize("limit", [math.inf, 0.3])
def test_uneven_micro_batches_give_the_full_batch_even_through_a_clip(engine, limit):
    def loss(w, c):
        product = w * c if limit == math.inf else gv.clip_gradient(w * c, max_value=limit)
        return engine.xp.mean(product)

    _, gradient = gv.accumulate(loss, 3)(engine.array(1.0), engine.array([1, 2, 3, 10]))
    engine.assert_close(gradient, 4)


def test_a_micro_batch_with_every_row_masked_is_left_out(engine):
    xp = engine.xp
    masked_mean = gv.accumulate(
        lambda w, c, mask: xp.sum(w * c * mask) / xp.sum(mask),
        2,
        weight=lambda c, mask: xp.sum(mask),
    )
    batch = engine.array([7, 9, 2, 4]), engine.array([0, 0, 1, 1])
    engine.assert_close(masked_mean(engine.array(1.0), *batch)[1], 3)


def test_a_half_precision_sum_does_not_stall(engine):
    with gv.GradientCollector(engine.trainable(1.0, "bfloat16")) as collector:
        for _ in range(300):
            collector.collect(lambda w: w * 1)
    engine.assert_close(collector.grads.tree, 300)


def test_clipping_survives_a_norm_whose_square_overflows(engine):
    clipped = gv.Grads([engine.array([3e20, 4e20], "float32")]).clip_by_norm(1.0)
    engine.assert_close(clipped[0], [0.6, 0.8], rtol=1e-6)


def test_clipping_refuses_an_infinite_gradient(engine):
    with pytest.raises(gv.NonFiniteError):
        gv.Grads([engine.array([math.inf, 1])]).clip_by_norm(1.0)


def test_repeated_rows_are_summed_before_anything_else(engine):
    rows = gv.RowSparse(engine.array([1, 1, 7], "int64"), engine.array([1, 2, 4]), (8,))
    grads, ones = gv.Grads([rows]), gv.Grads([engine.array([1] * 8)])
    engine.assert_close(grads.norm(), 5)
    for clipped, (first, last) in [
        (grads.clip_by_norm(1.0), (0.6, 0.8)),
        (grads.clip_by_value(2.5), (2.5, 2.5)),
    ]:
        engine.assert_close(clipped[0].to_dense(), [0, first, 0, 0, 0, 0, 0, last])
    for total in (grads + ones, ones + grads):
        engine.assert_close(total[0], [1, 4, 1, 1, 1, 1, 1, 5])
