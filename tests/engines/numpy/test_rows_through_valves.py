"""A valve on an embedding table leaves the table's gradient sparse."""

import tracemalloc

import numpy as np
import pytest

import gradvalve as gv
from support.engines import assert_close

IDS = np.array([1, 4, 1])
TABLE = np.arange(12.0).reshape(6, 2) - 4

VALVES = {
    "scale": lambda table: gv.scale_gradient(table, 0.5),
    "scale by row": lambda table: gv.scale_gradient(table, np.arange(len(table))[:, None]),
    "scale by column": lambda table: gv.reverse_gradient(table, np.array([2.0, 3.0])),
    "clip by value": lambda table: gv.clip_gradient(table, max_value=5),
    "clip by norm": lambda table: gv.clip_gradient([table, 2 * table[0]], max_norm=1)[0],
    "map": lambda table: gv.map_gradient(table, np.tanh),
    "straight through": lambda table: gv.straight_through(np.sign(table), table),
    "two": lambda table: gv.clip_gradient(gv.reverse_gradient(table), max_value=5),
}
WAYS = {
    "eager": gv.grad,
    "compiled": lambda f: gv.jit(gv.grad(f)),
    "checkpointed": lambda f: gv.jit(gv.grad(gv.checkpoint(f))),
}


def loss_through(valve, sparse):
    return lambda table, ids=IDS: np.sum(gv.nn.embedding(ids, valve(table), sparse=sparse) ** 2)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", VALVES)
def test_the_gradient_stays_sparse_and_equals_the_dense_one(name, way):
    gradient = WAYS[way](loss_through(VALVES[name], sparse=True))(TABLE)
    assert isinstance(gradient, gv.RowSparse)
    assert_close(gradient.to_dense(), gv.grad(loss_through(VALVES[name], sparse=False))(TABLE))


@pytest.mark.parametrize("name", VALVES)
def test_gradients_by_example_and_second_derivatives_equal_the_dense_ones(name):
    sparse, dense = (loss_through(VALVES[name], choice) for choice in (True, False))
    ids = np.array([[1, 4, 1], [0, 2, 5]])
    found, expected = (gv.vmap(gv.grad(f), (None, 0))(TABLE, ids) for f in (sparse, dense))
    assert_close(found.to_dense(), expected)
    found, expected = (gv.Grads([gv.hvp(f, TABLE, TABLE + 1)]).flatten() for f in (sparse, dense))
    assert_close(found, expected, atol=1e-14)


def test_a_valve_copies_no_table():
    table = gv.Variable(np.ones((500_000, 2)))
    tracemalloc.start()
    try:
        with gv.GradientCollector(table) as collector:
            collector.backward(loss_through(VALVES["two"], sparse=True)(table))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < table.nbytes / 10
    assert_close(collector.grads.norm(), np.sqrt(2 * (4**2 + 2**2)))
