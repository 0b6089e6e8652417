"""Every valve as a function of one tensor, with what it does to a gradient, for PyTorch's tests."""

import torch

import gradvalve as gv

HALF = torch.tensor(0.5, dtype=torch.float64)

_tripled = gv.custom_gradient(
    lambda x: x,
    vjp=lambda head, out, x: (3 * head,),
    jvp=lambda tangents, out, x: 3 * tangents[0],
)

VALVES = {
    "stop": (lambda x: gv.stop_gradient(x) + 0 * x, lambda head: 0 * head),
    "scale": (lambda x: gv.scale_gradient(x, 0.25), lambda head: 0.25 * head),
    "scale by zero": (lambda x: gv.scale_gradient(x, 0.0), lambda head: 0 * head),
    "scale by a tensor": (lambda x: gv.scale_gradient(x, HALF), lambda head: 0.5 * head),
    "reverse": (lambda x: gv.reverse_gradient(x), lambda head: -head),
    "straight through": (lambda x: gv.straight_through(x, 4 * x), lambda head: 4 * head),
    "custom": (lambda x: _tripled(x), lambda head: 3 * head),
    "clip by value": (lambda x: gv.clip_gradient(x, max_value=2), lambda head: head.clamp(-2, 2)),
    "clip by norm": (
        lambda x: gv.clip_gradient(x, max_norm=0.125),
        lambda head: head * (0.125 / head.norm()).clamp(max=1),
    ),
    "map": (lambda x: gv.map_gradient(x, torch.tanh), torch.tanh),
}
"""By name: the valve, whose output equals its input, and the gradient that it makes of a head."""

FACTORS = {
    "stop": 0.0,
    "scale": 0.25,
    "scale by zero": 0.0,
    "scale by a tensor": 0.5,
    "reverse": -1.0,
    "straight through": 4.0,
    "custom": 3.0,
}
"""The valves that multiply by a constant, and so have a forward mode."""


def tensor(values, requires_grad=False):
    return torch.tensor(values, dtype=torch.float64, requires_grad=requires_grad)
