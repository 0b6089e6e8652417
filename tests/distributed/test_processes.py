"""What real ranks saw over MPI and gloo. The scenarios are in `support/ranks.py`."""

import functools
import pickle

import numpy as np
import pytest

import gradvalve as gv
from support import ranks
from support.engines import Engine, assert_close, assert_same_bits

SETUPS = {2: ["mpi-numpy", "mpi-torch", "gloo-torch", "gloo-numpy"], 3: ["mpi-numpy"]}


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    @functools.cache
    def launch(size):
        folder = tmp_path_factory.mktemp("ranks")
        # Run so, a rank that fails stops the others.
        ranks.launch(size, "-m", "mpi4py", "-m", "support.ranks", folder, *SETUPS[size])
        return folder

    return launch


@pytest.fixture(
    scope="module",
    params=[(size, setup) for size, setups in SETUPS.items() for setup in setups],
    ids=lambda param: f"{param[1]}-{param[0]}",
)
def seen(request, launched):
    """For each scenario, the result on each rank."""
    size, setup = request.param
    by_rank = [pickle.loads((launched(size) / f"{setup}-{n}").read_bytes()) for n in range(size)]
    return {name: [each[name] for each in by_rank] for name in by_rank[0]}


def test_uneven_and_empty_shards_give_the_gradient_of_the_whole_batch(seen):
    expected = gv.grad(ranks.batch_loss)(ranks.PARAMS, ranks.IDS, ranks.LABELS)
    for grads, is_own_engine in seen["whole_batch"]:
        assert is_own_engine
        assert isinstance(grads["table"], gv.RowSparse)
        assert len(grads["table"].indices) <= len(ranks.IDS)
        assert_close(grads.flatten(), expected.flatten())
        assert_same_bits(grads.flatten(), seen["whole_batch"][0][0].flatten())


def test_ranks_count_by_their_weight_and_one_of_weight_0_not_at_all(seen):
    for gradient in seen["weighted_by_rows"]:
        assert_close(gradient, 4.0)


def test_a_parameter_that_one_rank_uses(seen):
    size = len(seen["used_by_one_rank"])
    for grads in seen["used_by_one_rank"]:
        assert_close(grads["a"], 2.0)
        assert_close(grads["b"], 6 / size)
        assert grads["table"].indices.tolist() == [2, 2]
        assert_close(grads["table"].to_dense(), [[0], [0], [2 / size]])


def test_sparse_on_one_rank_and_dense_on_the_others_is_dense(seen):
    size = len(seen["sparse_beside_dense"])
    for gradient in seen["sparse_beside_dense"]:
        assert_close(gradient, (np.array([0, 3, 0]) + size - 1) / size)


def test_leaves_of_every_kind_over_several_buffers(seen):
    mean_rank = (len(seen["mixed_leaves"]) - 1) / 2
    for rank, (tree, original) in enumerate(seen["mixed_leaves"]):
        assert (tree["half"].dtype, tree["brain"].dtype) == ("float32", "float32")
        assert_close(tree["half"], [60000], rtol=1e-6)
        assert_close(tree["brain"], [1 + mean_rank], rtol=1e-6)
        assert_close(tree["loss"], mean_rank)
        assert (tree["empty"].shape, tree["name"]) == ((0, 2), "net")
        assert_close(np.stack(tree["many"]), np.ones((9, 5)) * (np.arange(9) + mean_rank)[:, None])
        assert_close(original, np.full(5, rank))


def test_broadcast_copies_bits_into_trainable_leaves_and_spares_plain_ones(seen):
    root = len(seen["broadcasting"]) - 1
    for is_in_place, tree, _ in seen["broadcasting"]:
        assert is_in_place
        assert_same_bits(tree[0], np.array(ranks.BITS))
        assert_same_bits(tree[1], np.array(ranks.BITS, "float32"))
        assert_close(tree[2], Engine("numpy").array(ranks.BITS, "bfloat16"), rtol=0)
        assert [tree[3].tolist(), *tree[4:]] == [[True], root, None]
    assert_close(seen["broadcasting"][0][2], np.ones(4))


MISTAKES = {
    "key": "at ['a']: rank 0 has float64 of shape (2,), and rank 1 has nothing",
    "shape": "rank 1 has float64 of shape (1,)",
    "dtype": "rank 1 has float32",
    "none": "at [1]",
    "negative": "at least 0",
    "nan": "finite",
    "weightless": "total weight is 0",
    "function": "rank 1 has distributed.broadcast",
    "root": "the argument root",
    "range": "root must be one of",
    "tree": "at [1]",
}


def test_one_ranks_mistake_raises_on_all_and_the_group_lives_on(seen):
    for rank, (errors, kept, afterwards) in enumerate(seen["mistakes"]):
        for name, text in MISTAKES.items():
            assert isinstance(errors[name], gv.StructureError)
            assert text in str(errors[name])
        assert isinstance(errors["traced"], gv.TraceError)
        assert isinstance(errors["compiled"], gv.TraceError)
        assert_close(kept, [rank])
        assert_close(afterwards, [1.0, 2.0])


@pytest.mark.parametrize("seen", [(2, "mpi-torch"), (2, "gloo-torch")], indirect=True)
def test_assign_to_skips_the_same_parameters_on_every_rank(seen):
    assert seen["unreached"] == [[False, True, False]] * 2


def test_a_csr_gradient_keeps_its_pattern(seen):
    factor = (len(seen["matrices"]) + 1) / 2
    for layout, dense in seen["matrices"]:
        assert layout == "csr"
        assert_close(dense, factor * np.array([[0, 2], [4, 0]]))


@pytest.mark.parametrize("group", [None, 0, ()])
def test_what_is_no_group_is_refused(group):
    with pytest.raises(gv.EngineError, match=r"MPI\.COMM_WORLD"):
        gv.distributed.average(np.ones(2), group)
