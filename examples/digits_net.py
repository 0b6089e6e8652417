"""The network for 8×8 digits: shared features, with one head for the digit and one for its domain.

It is written once, and runs on whichever engine holds its parameters.
"""

import numpy as np

import gradvalve as gv
from layers import dense_layers, linear, perceptron


def initial_parameters(random: np.random.Generator) -> dict:
    return {
        "features": dense_layers(random, [64, 128, 64]),
        "labels": dense_layers(random, [64, 10]),
        "domain": dense_layers(random, [64, 64, 1]),
    }


def features(params: dict, images):
    """64 features for each row of `images`."""
    x = images
    for layer in params["features"]:
        x = linear(layer, x)
        # Without the layer norm, most of what the reversal gains is lost.
        x = gv.nn.relu(gv.nn.layer_norm(x, x.shape[-1:]))
    return x


def classify(params: dict, images):
    """The ten logits of each row of `images`."""
    return perceptron(params["labels"], features(params, images))
