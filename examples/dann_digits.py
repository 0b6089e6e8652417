"""Learn digits from labelled MNIST, and read the UCI digits without one of their labels.

A second head tries to tell which set each digit came from. Its gradient is reversed on the way into
the shared features, so they learn to hide the difference, and what the label head learns on one
set carries over to the other. The same net is trained twice: with a reversal of 0, and with it on.
"""

import time
from collections.abc import Sequence

import console

import numpy as np

import adaptation
import gradvalve as gv
from digits_data import Domains, mnist_to_uci
from digits_net import classify, features, initial_parameters
from layers import perceptron


def loss(params: dict, images, labels, reversal):
    """The label loss on the source half of `images`, plus the domain loss on all of them."""
    shared = features(params, images)
    label_logits = perceptron(params["labels"], shared[: adaptation.HALF_BATCH])
    domain_logits = perceptron(params["domain"], gv.reverse_gradient(shared, reversal))
    return gv.nn.cross_entropy(label_logits, labels) + adaptation.domain_loss(domain_logits)


def train(domains: Domains, options, name: str) -> adaptation.Outcome:
    """One run. Both runs of a seed start from the same weights and see the same batches."""
    random = np.random.default_rng([options.seed, 1])
    params = gv.convert(initial_parameters(random), options.engine)
    rate = adaptation.learning_rate(0.003, options.steps)
    optimizer = gv.optim.Adam(params, lr=rate, betas=adaptation.BETAS)
    state = optimizer.state

    # JAX cannot update in place, so a step for all three engines returns its new parameters.
    def step(params, state, images, labels, reversal):
        with gv.GradientCollector(params) as collector:
            value = collector.collect(loss, images, labels, reversal)
        params, state = optimizer.update(collector.grads, state, params)
        return params, state, value

    if not options.eager:
        step = gv.jit(step)

    start = time.perf_counter()
    bar = console.progress(range(options.steps), adaptation.TITLES[name])
    for count in bar:
        images, labels = gv.convert(adaptation.draw_batch(random, domains), options.engine)
        reversal = adaptation.reversal_at(count / options.steps) if name == "dann" else 0.0
        params, state, value = step(params, state, images, labels, reversal)
        if count % 100 == 0:
            bar.set_postfix(loss=f"{float(value):.3f}", refresh=False)

    params = gv.convert(params, "numpy")
    guesses = np.argmax(classify(params, domains.held_out), axis=1)
    return adaptation.Outcome(
        accuracy=float(np.mean(guesses == domains.held_out_labels)),
        seconds=time.perf_counter() - start,
        compilations=0 if options.eager else step.compilations,
        source_features=features(params, domains.source),
        target_features=features(params, domains.held_out),
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = console.Parser("dann_digits", __doc__, steps=6000, short_steps=200)
    parser.add_argument("--engine", choices=["numpy", "torch", "jax"], default="numpy")
    parser.add_argument("--eager", action="store_true", help="do not compile the step")
    options = parser.options(arguments)
    console.require(options.engine)

    domains = mnist_to_uci(np.random.default_rng([options.seed, 0]))
    outcomes = {name: train(domains, options, name) for name in ("source_only", "dann")}
    samples = {
        "Source: MNIST, with labels": domains.source[:8].reshape(-1, 8, 8),
        "Target: UCI digits, without": domains.target[:8].reshape(-1, 8, 8),
    }
    adaptation.present(options, outcomes, samples)


if __name__ == "__main__":
    console.run(main)
