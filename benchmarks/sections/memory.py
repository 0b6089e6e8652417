"""What `stop_gradient`, `accumulate` and `checkpoint` save, on the built-in engine, uncompiled.

NumPy reports its buffers to `tracemalloc`, so these peaks are exact, and leave out the inputs.
"""

import tracemalloc

import numpy as np

import gradvalve as gv
from benchmarks.contenders import as_numpy
from benchmarks.problems import Source
from benchmarks.race import distance
from benchmarks.report import Table, Target, megabytes, number, quotient

TITLE = "Memory"
WIDTH = 64


def peak_bytes(function, *arguments):
    """The result of a call, and the most memory that it held at once."""
    tracemalloc.start()
    try:
        return function(*arguments), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def compare(plain, saving, *arguments):
    """The peaks of two ways to the same gradient."""
    expected, plain_bytes = peak_bytes(plain, *arguments)
    actual, saving_bytes = peak_bytes(saving, *arguments)
    apart = distance(as_numpy(actual), as_numpy(expected))
    if apart > 1e-3:
        return {"saving": {"failure": f"differs from the plain gradient by {apart:.1e}"}}
    return {"plain": {"bytes": plain_bytes}, "saving": {"bytes": saving_bytes}}


def network(layers, x):
    for weight, bias in layers:
        x = np.tanh(x @ weight + bias)
    return x


def squared_output(layers, x):
    return np.mean(network(layers, x) ** 2)


def layers_and_rows(depth, rows):
    source = Source()
    return source.network(*[WIDTH] * (depth + 1)), source.normal(rows, WIDTH)


def stopped_branch(rows=4096):
    """A rollout whose state is stopped at every step, as a target network's would be."""
    layers, x = layers_and_rows(1, rows)

    def loss(layers, x, length, valve):
        for _ in range(length):
            x = valve(network(layers, x))
        return squared_output(layers, x)

    def measure(length, valve):
        return {"bytes": peak_bytes(gv.grad(loss), layers, x, length, valve)[1]}

    return {
        "plain": measure(100, lambda x: x),
        "saving": measure(100, gv.stop_gradient),
        "short": measure(10, gv.stop_gradient),
    }


def micro_batches(rows=32768):
    accumulated = gv.accumulate(squared_output, micro_batch_size=rows // 32)
    return compare(gv.value_and_grad(squared_output), accumulated, *layers_and_rows(8, rows))


def checkpoints(rows=4096):
    def in_blocks(layers, x):
        for start in range(0, len(layers), 10):
            x = gv.checkpoint(network)(layers[start : start + 10], x)
        return np.mean(x**2)

    return compare(gv.grad(squared_output), gv.grad(in_blocks), *layers_and_rows(100, rows))


CASES = {
    "stop_gradient": (stopped_branch, "after each of 100 layers"),
    "accumulate": (micro_batches, "32 micro-batches, 8 layers"),
    "checkpoint": (checkpoints, "100 layers in blocks of 10"),
}


def cases(choice):
    return {name: measure for name, (measure, _) in CASES.items()}


def size(figures, label):
    return figures.get(label, {}).get("bytes")


def share(figures):
    return quotient(size(figures, "saving"), size(figures, "plain"))


def tables(measured):
    rows = [
        [
            f"`{name}`: {CASES[name][1]}",
            megabytes(size(figures, "plain")),
            megabytes(size(figures, "saving")),
            number(share(figures)),
        ]
        for name, figures in measured.items()
    ]
    caption = "Peak megabytes allocated while taking a gradient, uncompiled, on tanh layers of 64."
    return [Table(caption, ["Means", "Without", "With", "Share"], rows)]


def targets(measured):
    for name, figures in measured.items():
        if name == "stop_gradient":
            claim = "`stop_gradient`: growth of peak memory from 10 stopped layers to 100"
            growth = quotient(size(figures, "saving"), size(figures, "short"))
            yield Target(claim, growth, "at most", 1.05)
        else:
            bound = 1 / 16 if name == "accumulate" else 1 / 3
            yield Target(
                f"`{name}`: share of the usual peak memory", share(figures), "under", bound
            )
