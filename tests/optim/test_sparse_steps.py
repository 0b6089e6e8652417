"""Sparse gradients: exact without `lazy`, and at the cost of their rows with it."""

import tracemalloc

import numpy as np
import pytest

import gradvalve as gv
from support.engines import assert_close, assert_same_bits
from support.optimizers import SETTINGS, make_optimizer, pytorch_result

RANDOM = np.random.default_rng(2)
TABLE = RANDOM.normal(size=(6, 2))
IDS = [np.array([1, 4, 1, 1]), np.array([4, 4, 1, 4])]
VALUES = RANDOM.normal(size=(2, 4, 2))
TOUCHED, UNTOUCHED = [1, 4], [0, 2, 3, 5]


def dense(ids, values):
    whole = np.zeros_like(TABLE)
    np.add.at(whole, ids, values)
    return whole


DENSE = [dense(ids, values) for ids, values in zip(IDS, VALUES, strict=True)]


def sparse_gradients(engine):
    for ids, values in zip(IDS, VALUES, strict=True):
        yield gv.RowSparse(engine.array(ids, "int64"), engine.array(values), TABLE.shape)


def lazy_result(setting):
    """Both steps touch the same rows, which therefore move as a dense parameter would."""
    expected = TABLE.copy()
    expected[TOUCHED] = pytorch_result(setting, TABLE[TOUCHED], [each[TOUCHED] for each in DENSE])
    return expected


@pytest.mark.parametrize("setting", ["sgd", "momentum", "adamw"])
def test_without_lazy_a_sparse_gradient_acts_as_its_dense_form(engine, setting):
    optimizer = make_optimizer(setting, engine.trainable(TABLE))
    for gradient in sparse_gradients(engine):
        optimizer.step(gradient)
    assert_close(optimizer.params, pytorch_result(setting, TABLE, DENSE))


@pytest.mark.parametrize("setting", SETTINGS)
def test_lazy_steps_move_only_the_touched_rows(engine, setting):
    stateful = make_optimizer(setting, engine.trainable(TABLE), lazy=True)
    plain = make_optimizer(setting, engine.array(TABLE), lazy=True)
    pure, state = engine.array(TABLE), stateful.state
    for gradient in sparse_gradients(engine):
        pure, state = stateful.update(gradient, state, pure)
        stateful.step(gradient)
        plain.step(gradient)
    for table in (stateful.params, plain.params, pure):
        assert_close(table, lazy_result(setting))
        assert_same_bits(engine.numpy(table)[UNTOUCHED], TABLE[UNTOUCHED])


def test_a_row_that_a_later_step_misses_keeps_its_value_and_moments(engine):
    optimizer = make_optimizer("adamw", engine.trainable(TABLE), lazy=True)
    optimizer.step(next(sparse_gradients(engine)))
    table, state = engine.numpy(optimizer.params), optimizer.state
    elsewhere = engine.array([0, 0, 0, 0], "int64")
    optimizer.step(gv.RowSparse(elsewhere, engine.array(VALUES[1]), TABLE.shape))
    assert_same_bits(engine.numpy(optimizer.params)[1:], table[1:])
    for name in ("first_moment", "second_moment"):
        assert_same_bits(engine.numpy(optimizer.state[name])[1:], engine.numpy(state[name])[1:])
        assert not engine.numpy(state[name])[0].any()


def test_a_repeated_row_gets_its_gradient_once_through_a_lazy_update(engine):
    table = engine.array(TABLE)
    optimizer = gv.optim.SGD(table, lr=0.5, lazy=True)

    def total(table, values):
        rows = gv.RowSparse(engine.array(IDS[0], "int64"), values, TABLE.shape)
        return engine.xp.sum(optimizer.update(rows, optimizer.state, table)[0])

    by_table, by_values = gv.grad(total, (0, 1))(table, engine.array(VALUES[0]))
    engine.assert_close(by_table, np.ones((6, 2)))
    engine.assert_close(by_values, np.full((4, 2), -0.5))


def embedding_step(table, optimizer):
    def step(ids, directions):
        with gv.GradientCollector(table) as collector:
            collector.backward((gv.nn.embedding(ids, table, sparse=True) * directions).sum())
        optimizer.step(collector.grads)

    return step


@pytest.mark.parametrize("setting", ["momentum", "adamw"])
@pytest.mark.parametrize(
    ("engine", "compiled"),
    [("numpy", False), ("numpy", True), ("torch", False)],
    indirect=["engine"],
)
def test_from_lookup_to_update(engine, compiled, setting):
    table = engine.trainable(TABLE)
    step = embedding_step(table, make_optimizer(setting, table, lazy=True))
    step = gv.jit(step) if compiled else step
    for ids, values in zip(IDS, VALUES, strict=True):
        step(engine.array(ids, "int64"), engine.array(values))
    assert_close(table, lazy_result(setting))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_lazy_step_allocates_nothing_of_the_size_of_the_table(compiled):
    table = gv.Variable(np.ones((500_000, 2)))
    step = embedding_step(table, gv.optim.Adam(table, lazy=True))
    step = gv.jit(step) if compiled else step
    step(IDS[0], VALUES[0])
    tracemalloc.start()
    try:
        step(IDS[1], VALUES[1])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < table.numpy().nbytes / 20
