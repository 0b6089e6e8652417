"""Solve a fourth-order beam equation with a network, and compare it with the closed form.

A cantilever on [0, 1] bends under a load: u'''' = sin(πx). It is clamped at 0, where u = u' = 0,
and free at 1, where u'' = u''' = 0. The loss holds the network's fourth derivative, which
`gv.derivative` takes by Taylor series; its gradient by the weights is a derivative of order five.
"""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import console

import numpy as np

import gradvalve as gv
from layers import dense_layers, perceptron
from pictures import BLUE, GREY, ORANGE, picture

POINTS = np.linspace(0, 1, 256, dtype=np.float32)[:, None]
FREE_END = np.ones((1, 1), np.float32)


def exact(x):
    pi = np.pi
    return np.sin(pi * x) / pi**4 - x / pi**3 + x**2 / (2 * pi) - x**3 / (6 * pi)


def deflection(params: list, x):
    """The factor x² builds the clamped end in, which trains far better than a penalty for it."""
    return x**2 * perceptron(params, x, np.tanh)


def beam_loss(u, points):
    """How far the function `u` is from the equation at `points`, and from a free end."""
    residual = gv.derivative(u, order=4)(points) - np.sin(np.pi * points)
    moment = gv.derivative(u, order=2)(FREE_END)
    shear = gv.derivative(u, order=3)(FREE_END)
    return np.mean(residual**2) + np.sum(moment**2 + shear**2)


def train(seed: int, steps: int) -> tuple[list, list[float], int]:
    """The trained parameters, the loss at each step, and the number of compilations."""
    params = gv.variables(dense_layers(np.random.default_rng(seed), [1, 32, 32, 32, 1]))

    def cosine(count):
        return 3e-3 * (1 + np.cos(np.pi * count / steps)) / 2

    optimizer = gv.optim.Adam(params, lr=cosine)

    @gv.jit
    def step(points):
        with gv.GradientCollector(params) as collector:
            value = collector.backward(beam_loss(partial(deflection, params), points))
        optimizer.step(collector.grads)
        return value

    losses = [float(step(POINTS)) for _ in console.progress(range(steps), "Training")]
    return gv.convert(params, "numpy"), losses, step.compilations


def draw(path: Path, x: np.ndarray, learned: np.ndarray, losses: list[float]) -> None:
    with picture(path, inches=(12, 3.8)) as figure:
        shape, error, history = figure.subplots(1, 3)
        shape.plot(x, exact(x), color=BLUE, linewidth=4, alpha=0.5, label="closed form")
        shape.plot(x, learned, color=ORANGE, linestyle="--", label="network")
        shape.set(title="Deflection", xlabel="x", ylabel="u(x)")
        shape.legend()
        error.plot(x, learned - exact(x), color=ORANGE)
        error.set(title="Network minus closed form", xlabel="x")
        history.semilogy(losses, color=GREY, linewidth=0.8)
        history.set(title="Loss", xlabel="step")


def main(arguments: Sequence[str] | None = None) -> None:
    options = console.Parser("pinn_beam", __doc__, steps=5000, short_steps=500).options(arguments)
    start = time.perf_counter()
    params, losses, compilations = train(options.seed, options.steps)
    seconds = time.perf_counter() - start

    x = np.linspace(0, 1, 1001)[:, None]
    learned = deflection(params, x)
    error = float(np.linalg.norm(learned - exact(x)) / np.linalg.norm(exact(x)))
    draw(options.picture, x, learned, losses)
    console.report(
        options,
        {"relative_error": error, "seconds": seconds, "compilations": compilations},
        [
            ["Beam", "Result"],
            ["Relative L2 error", f"{error:.1e}"],
            ["Deflection of the tip", f"{learned[-1, 0]:.6f}"],
            ["The same, in closed form", f"{exact(1.0):.6f}"],
            ["Seconds", f"{seconds:.1f}"],
        ],
    )


if __name__ == "__main__":
    console.run(main)
