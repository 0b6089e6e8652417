"""Sparse tensors through valves, as arguments, and as gradients."""

import math

import pytest
import torch
from torch.nn.functional import embedding
from torch.testing import assert_close

import gradvalve as gv
from support.torch_valves import VALVES, tensor

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")

LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]
MATRIX = [[1.0, 0.0], [-3.0, 2.0]]
SPARSE_VALVES = {name: pair for name, pair in VALVES.items() if name not in ("stop", "custom")}
every_valve = pytest.mark.parametrize(("valve", "rule"), SPARSE_VALVES.values(), ids=SPARSE_VALVES)


def looked_up(table):
    return (embedding(torch.tensor([1, 1, 3]), table, sparse=True) * tensor([[1], [2], [4]])).sum()


def rows_gradient():
    return gv.grad(lambda tree: looked_up(tree["table"]))({"table": tensor([[1.0]] * 4)})


@every_valve
@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=str)
def test_a_sparse_tensor_keeps_its_format_through_a_valve(valve, rule, layout):
    matrix = tensor(MATRIX).to_sparse(layout=layout)
    assert_close(valve(matrix), matrix)
    weights = tensor([[1.0, 0.0], [3.0, -4.0]])
    gradient = gv.grad(lambda matrix: (valve(matrix).to_dense() * weights).sum())(matrix)
    assert gradient.layout == layout
    assert_close(gradient.to_dense(), rule(weights))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_the_gradient_of_a_sparse_tensor_lies_on_its_pattern(layout):
    matrix = tensor(MATRIX).to_sparse(layout=layout)
    assert_close(gv.stop_gradient(matrix), matrix)
    gradient = gv.grad(lambda matrix: (matrix @ tensor([[5.0], [7.0]])).sum())(matrix)
    assert gradient.layout == layout
    assert gradient.to_dense().tolist() == [[5, 0], [5, 7]]


@every_valve
def test_a_sparse_gradient_stays_sparse_through_a_valve(valve, rule):
    gradient = gv.grad(lambda table: looked_up(valve(table)))(tensor([[1.0]] * 4))
    assert gradient.is_sparse
    assert_close(gradient.to_dense(), rule(tensor([[0.0], [3.0], [0.0], [4.0]])))


def test_a_scale_for_each_row_of_a_sparse_gradient():
    scales = tensor([[1.0], [0.5], [1.0], [0.0]])

    def loss(table):
        rows = embedding(torch.tensor([1, 3]), gv.scale_gradient(table, scales), sparse=True)
        return (rows * tensor([[4.0], [math.inf]])).sum()

    gradient = gv.grad(loss)(tensor([[1.0]] * 4))
    assert gradient.is_sparse
    assert gradient.to_dense().flatten().tolist() == [0, 2, 0, 0]


def test_algebra_sums_repeated_rows_and_stays_sparse():
    grads = rows_gradient()
    assert (grads.norm(), grads.dot(grads)) == (5, 25)
    for result, rows in [
        (grads + grads, [6, 8]),
        (grads * grads, [9, 16]),
        (-grads / 2, [-1.5, -2]),
        (grads.clip_by_value(2.5), [2.5, 2.5]),
        (grads.clip_by_norm(1), [0.6, 0.8]),
    ]:
        assert result["table"].is_sparse
        assert_close(result["table"].to_dense()[1::2, 0], tensor(rows))


@pytest.mark.parametrize("layout", [torch.strided, *LAYOUTS], ids=str)
def test_gradients_of_different_layouts_add_in_either_order(layout):
    other = tensor([[1.0], [1.0], [0.0], [0.0]])
    other = gv.Grads(
        {"table": other if layout is torch.strided else other.to_sparse(layout=layout)}
    )
    for total in (rows_gradient() + other, other + rows_gradient()):
        assert (total["table"].layout is torch.strided) == (layout is torch.strided)
        assert total["table"].to_dense().flatten().tolist() == [1, 4, 0, 4]


@pytest.mark.parametrize("layout", [torch.strided, *LAYOUTS], ids=str)
def test_products_of_sparse_gradients_with_different_patterns(layout):
    first, second = gv.Grads([tensor(MATRIX).to_sparse_csr()]), tensor([[2.0, 5.0], [7.0, 0.0]])
    second = gv.Grads([second if layout is torch.strided else second.to_sparse(layout=layout)])
    assert first.dot(second) == second.dot(first) == -19
    assert (first * second)[0].to_dense().tolist() == [[2, 0], [-21, 0]]


def test_the_norm_of_a_sparse_gradient_is_differentiable():
    def penalty(factor):
        inner = gv.grad(lambda tree: factor * looked_up(tree["table"]))
        return inner({"table": tensor([[1.0]] * 4)}).norm()

    assert_close(gv.grad(penalty)(tensor(2.0)), tensor(5.0))


def test_a_collected_sparse_gradient_feeds_torch_optim():
    table = torch.nn.Embedding.from_pretrained(tensor([[1.0]] * 4), freeze=False, sparse=True)
    with gv.GradientCollector(table) as collector:
        for ids in ([1, 1], [3]):
            collector.backward(table(torch.tensor(ids)).sum())
    collector.grads.assign_to(table)
    assert table.weight.grad.is_sparse
    torch.optim.SGD(table.parameters(), lr=1).step()
    assert table.weight.flatten().tolist() == [1, -1, 1, 0]


def test_forward_mode_refuses_a_sparse_tensor():
    matrix = tensor(MATRIX).to_sparse()
    with pytest.raises(gv.NotDifferentiableError, match="sparse"):
        gv.jvp(lambda matrix: matrix.to_dense(), (matrix,), (matrix,))
