"""The domain-adversarial examples: their data, their gradient, and a short run of each."""

from argparse import Namespace

import numpy as np
import pytest
import torch

import dann_digits
import dann_mnistm
import digits_data
import digits_net
import gradvalve as gv
from adaptation import HALF_BATCH, draw_batch
from support.examples import short_run


@pytest.fixture(scope="module")
def domains():
    return digits_data.mnist_to_uci(np.random.default_rng(0))


def test_held_out_digits_are_not_trained_on(domains):
    assert (len(domains.source), len(domains.target), len(domains.held_out)) == (4000, 1200, 597)
    assert not {row.tobytes() for row in domains.target} & {r.tobytes() for r in domains.held_out}


def test_the_mnist_file_is_read_with_its_labels():
    images, labels = digits_data.mnist()
    assert (images.shape, images.min(), images.max()) == ((5000, 28, 28), 0, 1)
    assert np.bincount(labels).tolist() == [500] * 10


def test_a_narrow_digit_is_centred_and_not_stretched():
    image = np.zeros((28, 28), np.float32)
    image[3:19, 20:24] = 1
    expected = np.zeros((8, 8))
    expected[:, 3:5] = 1
    np.testing.assert_array_equal(digits_data.shrink(image), expected)


def test_the_features_descend_the_label_loss_and_climb_the_domain_loss(domains):
    functional = torch.nn.functional
    random = np.random.default_rng(1)
    initial, (images, labels) = digits_net.initial_parameters(random), draw_batch(random, domains)
    grads = gv.grad(dann_digits.loss)(initial, images, labels, 0.3)

    params = gv.variables(gv.convert(initial, "torch"))

    def linear(x, part, index):
        return x @ params[part][index]["weight"] + params[part][index]["bias"]

    x = torch.tensor(images)
    for index, width in enumerate([128, 64]):
        x = functional.layer_norm(linear(x, "features", index), (width,)).relu()
    label_loss = functional.cross_entropy(linear(x[:HALF_BATCH], "labels", 0), torch.tensor(labels))
    logits = linear(linear(x, "domain", 0).relu(), "domain", 1)[:, 0]
    is_target = (torch.arange(len(x)) >= HALF_BATCH).float()
    domain_loss = 2 * functional.binary_cross_entropy_with_logits(logits, is_target)

    for part, objective in [("features", label_loss - 0.3 * domain_loss), ("domain", domain_loss)]:
        (expected,) = torch.autograd.grad(objective, params[part][0]["weight"], retain_graph=True)
        np.testing.assert_allclose(grads[part][0]["weight"], expected, rtol=1e-3, atol=1e-6)


def test_the_demo_learns_and_compiles_once(tmp_path):
    results = short_run(dann_digits, tmp_path)
    assert results["source_only"] > 0.6 and results["dann"] > 0.6
    assert results["compilations"] == 1


@pytest.mark.parametrize("engine_name, eager", [("torch", True), ("jax", False)])
def test_every_engine_trains_the_same_net(domains, engine_name, eager):
    def trained_features(engine, eager):
        options = Namespace(seed=0, steps=5, engine=engine, eager=eager)
        return dann_digits.train(domains, options, "dann").target_features

    expected = trained_features("numpy", eager=True)
    np.testing.assert_allclose(trained_features(engine_name, eager), expected, atol=1e-3)


def test_the_convolutional_net_learns_and_compiles_once(tmp_path):
    results = short_run(dann_mnistm, tmp_path)
    # Guessing scores 0.1, with a deviation of 0.02 on this many digits.
    assert results["source_only"] > 0.2 and results["dann"] > 0.2
    assert results["compilations"] == 1
