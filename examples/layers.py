"""Dense layers as plain dictionaries of arrays, which compute on any engine."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

import gradvalve as gv


def uniform(random: np.random.Generator, shape: tuple[int, ...], fan_in: int) -> np.ndarray:
    """Starting values within ±1/√fan_in."""
    bound = fan_in**-0.5
    return random.uniform(-bound, bound, shape).astype(np.float32)


def dense_layers(random: np.random.Generator, sizes: Sequence[int]) -> list[dict]:
    """The parameters of a network whose layers have the widths `sizes`, input first."""
    return [
        {
            "weight": uniform(random, (inputs, outputs), inputs),
            "bias": uniform(random, (outputs,), inputs),
        }
        for inputs, outputs in pairwise(sizes)
    ]


def linear(layer: dict, x):
    return x @ layer["weight"] + layer["bias"]


def perceptron(layers: Sequence[dict], x, activation: Callable = gv.nn.relu):
    """`layers` in turn, with `activation` after all but the last."""
    for layer in layers[:-1]:
        x = activation(linear(layer, x))
    return linear(layers[-1], x)
