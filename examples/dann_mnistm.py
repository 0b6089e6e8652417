"""Adapt a convolutional net from MNIST to digits blended with photographs, which have no labels.

The net and its schedules follow Ganin and Lempitsky (2015), with a layer norm on the features. It
is trained twice: with a reversal of 0, and with it on. The whole step, from the convolutions to the
optimizer, is one compiled call that updates the parameters in place.
"""

import time
from collections.abc import Sequence

import console

import numpy as np

import adaptation
import gradvalve as gv
from digits_data import Domains, mnist_to_blends
from layers import dense_layers, perceptron, uniform

FEATURES = 48 * 4 * 4


def convolution(random: np.random.Generator, inputs: int, outputs: int) -> dict:
    fan_in = inputs * 5 * 5
    return {
        "weight": uniform(random, (outputs, inputs, 5, 5), fan_in),
        "bias": uniform(random, (outputs,), fan_in),
    }


def initial_parameters(random: np.random.Generator) -> dict:
    return {
        "features": [convolution(random, 3, 32), convolution(random, 32, 48)],
        "labels": dense_layers(random, [FEATURES, 100, 100, 10]),
        "domain": dense_layers(random, [FEATURES, 100, 1]),
    }


def features(params: dict, images):
    first, second = params["features"]
    x = gv.nn.relu(gv.nn.max_pool2d(gv.nn.conv2d(images, first["weight"], first["bias"]), 2))
    x = gv.nn.max_pool2d(gv.nn.conv2d(x, second["weight"], second["bias"]), 2)
    return gv.nn.relu(gv.nn.layer_norm(x.reshape(-1, FEATURES), (FEATURES,)))


def loss(params: dict, images, labels, reversal):
    """The label loss on the source half of `images`, plus the domain loss on all of them."""
    shared = features(params, images)
    label_logits = perceptron(params["labels"], shared[: adaptation.HALF_BATCH])
    domain_logits = perceptron(params["domain"], gv.reverse_gradient(shared, reversal))
    return gv.nn.cross_entropy(label_logits, labels) + adaptation.domain_loss(domain_logits)


def train(domains: Domains, options, name: str) -> adaptation.Outcome:
    """One run. Both runs of a seed start from the same weights and see the same batches."""
    random = np.random.default_rng([options.seed, 1])
    params = gv.variables(initial_parameters(random))
    rate = adaptation.learning_rate(0.001, options.steps)
    optimizer = gv.optim.Adam(params, lr=rate, betas=adaptation.BETAS)

    @gv.jit
    def step(images, labels, reversal):
        with gv.GradientCollector(params) as collector:
            value = collector.backward(loss(params, images, labels, reversal))
        optimizer.step(collector.grads)
        return value

    start = time.perf_counter()
    bar = console.progress(range(options.steps), adaptation.TITLES[name])
    for count in bar:
        reversal = adaptation.reversal_at(count / options.steps) if name == "dann" else 0.0
        value = step(*adaptation.draw_batch(random, domains), reversal)
        bar.set_postfix(loss=f"{float(value):.3f}", refresh=False)

    trained = gv.convert(params, "numpy")
    target_features = features(trained, domains.held_out)
    guesses = np.argmax(perceptron(trained["labels"], target_features), axis=1)
    return adaptation.Outcome(
        accuracy=float(np.mean(guesses == domains.held_out_labels)),
        seconds=time.perf_counter() - start,
        compilations=step.compilations,
        source_features=features(trained, domains.source[: len(domains.held_out)]),
        target_features=target_features,
    )


def main(arguments: Sequence[str] | None = None) -> None:
    options = console.Parser("dann_mnistm", __doc__, steps=2000, short_steps=20).options(arguments)
    domains = mnist_to_blends(np.random.default_rng([options.seed, 0]))
    if options.short:
        domains = domains._replace(
            held_out=domains.held_out[:200], held_out_labels=domains.held_out_labels[:200]
        )
    outcomes = {name: train(domains, options, name) for name in ("source_only", "dann")}
    samples = {
        "Source: MNIST, with labels": np.moveaxis(domains.source[:8], 1, -1),
        "Target: blends, without": np.moveaxis(domains.held_out[:8], 1, -1),
    }
    adaptation.present(options, outcomes, samples)


if __name__ == "__main__":
    console.run(main)
