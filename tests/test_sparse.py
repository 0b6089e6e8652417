"""A `RowSparse` computes as its dense array would, or refuses."""

import operator

import numpy as np
import pytest

import gradvalve as gv
from support.engines import assert_close

DENSE = np.array([[0, 0], [-2.0, 3], [0, 0], [5, 6]])
OTHER = np.array([[0, 0], [7.0, 8], [2, 1], [0, 0]])


def rows(engine):
    values = engine.array([[1, 2], [5, 6], [-3, 1]])
    return gv.RowSparse(engine.array([1, 3, 1], "int64"), values, (4, 2))


def other_rows(engine):
    values = engine.array([[1, 1], [7, 8], [1, 0]])
    return gv.RowSparse(engine.array([2, 1, 2], "int64"), values, (4, 2))


def dense(value):
    return value.to_dense() if hasattr(value, "to_dense") else value


def test_repeated_rows_add_up(engine):
    engine.assert_close(rows(engine).to_dense(), DENSE)
    engine.assert_close(rows(engine).merged().values, [[-2, 3], [5, 6], [0, 0]])
    engine.assert_close(rows(engine).totals(), [[-2, 3], [5, 6], [-2, 3]])


@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul])
def test_arithmetic_matches_dense(engine, operation):
    expected = operation(DENSE, OTHER)
    assert_close(dense(operation(rows(engine), other_rows(engine))), expected)
    assert_close(dense(operation(rows(engine), engine.array(OTHER))), expected)
    assert_close(dense(operation(engine.array(DENSE), other_rows(engine))), expected)


@pytest.mark.parametrize("engine", ["numpy", "jax"], indirect=True)
def test_a_traced_array_may_stand_on_the_left(engine):
    def total(x):
        return (x + rows(engine)).sum() + (x * rows(engine)).to_dense().sum()

    engine.assert_close(gv.grad(total)(engine.array(OTHER)), 1 + DENSE)


def test_nonlinear_functions_see_the_totals(engines):
    sparse = rows(engines["numpy"])
    for function in (np.sign, np.tanh, abs, lambda x: x**2, lambda x: np.clip(x, -1.5, 2.5)):
        assert_close(function(sparse).to_dense(), function(DENSE))


def test_what_would_fill_the_other_rows_is_refused(engines):
    sparse = rows(engines["numpy"])
    for function in (np.exp, np.asarray, lambda x: x + 1, lambda x: x.clip(1, 2), lambda x: x**0):
        with pytest.raises((TypeError, gv.StructureError), match="to_dense"):
            function(sparse)
    with pytest.raises(gv.StructureError, match=r"\(4, 2\) and \(2,\)"):
        sparse * np.ones(2)


@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_out_of_range_raises(engine, index):
    with pytest.raises(IndexError, match="below 4"):
        gv.RowSparse(engine.array([0, index], "int64"), engine.array([1, 2]), (4,))


def test_an_index_out_of_range_raises_in_compiled_code():
    densify = gv.jit(lambda ids: gv.RowSparse(ids, np.ones(2), (4,)).to_dense())
    assert densify(np.array([3, 3])).tolist() == [0, 0, 0, 2]
    with pytest.raises(IndexError):
        densify(np.array([3, -1]))


def test_parts_that_do_not_fit_raise():
    with pytest.raises(gv.StructureError, match="one row for each index"):
        gv.RowSparse([0, 1], np.ones((2, 3)), (4, 2))
    with pytest.raises(gv.StructureError, match="must be integers"):
        gv.RowSparse(np.array([0.0]), np.ones(1), (4,))


def test_no_rows_is_zero():
    empty = gv.RowSparse([], np.ones((0, 2)), (3, 2))
    assert_close(empty.to_dense(), np.zeros((3, 2)))
    assert gv.Grads([empty]).norm() == 0


@pytest.mark.parametrize("engine", ["numpy", "jax"], indirect=True)
def test_passes_in_and_out_of_jit(engine):
    double = gv.jit(lambda sparse: (2 * sparse).merged())
    engine.assert_close(double(rows(engine)).to_dense(), 2 * DENSE)
    engine.assert_close(double(other_rows(engine)).to_dense(), 2 * OTHER)
    assert double.compilations == 1


def test_gains_a_batch_axis_under_vmap(engine):
    batch = gv.vmap(lambda factor: rows(engine) * factor)(engine.array([1, 10]))
    expected = np.stack([DENSE, 10 * DENSE])
    assert (type(batch), batch.shape) == (gv.RowSparse, (2, 4, 2))
    engine.assert_close(batch.to_dense(), expected)
    engine.assert_close(gv.vmap(lambda one: one.to_dense())(batch), expected)
    grads = gv.Grads([batch])
    engine.assert_close(grads.norm(), np.linalg.norm(expected))
    engine.assert_close(grads.dot(grads + grads), 2 * np.sum(expected**2))
    engine.assert_close((grads + [engine.array(expected)])[0], 2 * expected)  # noqa: RUF005


def test_per_example_gradients_of_a_table_stay_sparse():
    def loss(table, ids):
        return np.sum(gv.nn.embedding(ids, table, sparse=True) ** 2)

    table = np.arange(8.0).reshape(4, 2)
    gradients = gv.vmap(gv.grad(loss), (None, 0))(table, np.array([[1, 1], [0, 3]]))
    assert isinstance(gradients, gv.RowSparse)
    counts = np.array([[0, 2, 0, 0], [1, 0, 0, 1]])
    assert_close(gradients.to_dense(), 2 * counts[:, :, None] * table)
