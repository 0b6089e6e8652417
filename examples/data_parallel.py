"""Train the digits net on several processes: mpiexec -n 2 python examples/data_parallel.py

Each rank takes the gradient of its own shard of a batch, and `gv.distributed.average` weights
those by their rows. The shards are uneven on purpose: a plain mean over the ranks would be wrong.
"""

import os
import time
from collections.abc import Sequence
from pathlib import Path

import console

import numpy as np

import gradvalve as gv
from digits_data import mnist_to_uci
from digits_net import classify, initial_parameters
from pictures import BLUE, picture

BATCH_SIZE = 128
TRAINING_DIGITS = 3500


def loss(params: dict, images, labels):
    return gv.nn.cross_entropy(classify(params, images), labels)


def shard_of(batch: np.ndarray, world) -> np.ndarray:
    """This rank's part of `batch`. Each rank gets more rows than the one before."""
    start, stop = (len(batch) * edge**2 // world.size**2 for edge in (world.rank, world.rank + 1))
    return batch[start:stop]


def starting_parameters(world, seed: int) -> dict:
    """Each rank draws its own, as it would without a seed, and then takes those of rank 0."""
    params = initial_parameters(np.random.default_rng([seed, world.rank]))
    del params["domain"]
    return gv.distributed.broadcast(gv.variables(params), world)


def errors_of_averaging(world, params: dict, images, labels) -> list[float]:
    """How far the weighted and the plain mean over the ranks are from one process's gradient."""
    whole = gv.grad(loss)(params, images, labels)
    rows = shard_of(np.arange(len(images)), world)
    own = gv.grad(loss)(params, images[rows], labels[rows])
    means = [gv.distributed.average(own, world, weight=weight) for weight in (len(rows), 1)]
    return [float((mean - whole).norm() / whole.norm()) for mean in means]


def train(world, params: dict, images, labels, random: np.random.Generator, steps: int) -> list:
    """Train `params` in place, and return the loss of the whole batch at each step."""
    optimizer = gv.optim.Adam(params, lr=lambda count: 3e-3 * (1 - count / steps))
    # Ranks talk between compiled calls, so the step is compiled in two halves.
    gradient = gv.jit(gv.value_and_grad(loss))
    descend = gv.jit(optimizer.step)

    losses = []
    for _ in console.progress(range(steps), "Training") if world.rank == 0 else range(steps):
        rows = shard_of(random.integers(len(images), size=BATCH_SIZE), world)
        own = gradient(params, images[rows], labels[rows])
        value, grads = gv.distributed.average(own, world, weight=len(rows))
        descend(grads)
        losses.append(float(value))
    return losses


def draw(path: Path, losses: list[float], size: int) -> None:
    with picture(path, inches=(6, 3.8)) as figure:
        axes = figure.subplots()
        axes.semilogy(losses, color=BLUE, linewidth=0.8)
        axes.set(title=f"Loss of the whole batch, over {size} ranks", xlabel="step")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = console.Parser("data_parallel", __doc__, steps=1500, short_steps=150)
    options = parser.options(arguments)
    console.require("mpi4py")
    from mpi4py import MPI

    # The ranks are the parallelism. A pool of threads in each would only compete for the cores.
    os.environ.setdefault("GRADVALVE_NUM_THREADS", "1")
    world = MPI.COMM_WORLD
    random = np.random.default_rng(options.seed)
    digits = mnist_to_uci(random)
    images, unseen = np.split(digits.source, [TRAINING_DIGITS])
    labels, unseen_labels = np.split(digits.source_labels, [TRAINING_DIGITS])

    params = starting_parameters(world, options.seed)
    weighted, plain = errors_of_averaging(world, params, images[:BATCH_SIZE], labels[:BATCH_SIZE])
    start = time.perf_counter()
    losses = train(world, params, images, labels, random, options.steps)
    seconds = time.perf_counter() - start
    copies = world.gather(gv.Grads(params).flatten().tobytes())
    if world.rank != 0:
        return

    accuracy = float(np.mean(np.argmax(classify(params, unseen), axis=1) == unseen_labels))
    ranks_agree = len(set(copies)) == 1
    draw(options.picture, losses, world.size)
    console.report(
        options,
        {
            "ranks": world.size,
            "accuracy": accuracy,
            "weighted_error": weighted,
            "unweighted_error": plain,
            "ranks_agree": ranks_agree,
            "seconds": seconds,
        },
        [
            [f"{world.size} ranks", "Result"],
            ["Accuracy on unseen digits", f"{accuracy:.1%}"],
            ["Gradient's error, weighted by rows", f"{weighted:.1e}"],
            ["The same, by a plain mean", f"{plain:.1e}"],
            ["Same weights on every rank", "yes" if ranks_agree else "no"],
            ["Seconds", f"{seconds:.1f}"],
        ],
    )


if __name__ == "__main__":
    console.run(main)
