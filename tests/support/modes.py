"""The ways to differentiate a function of one scalar, for tests that try every mix of them."""

import itertools

import pytest

import gradvalve as gv


def reverse(f):
    return gv.grad(f)


def forward(f):
    return lambda x: gv.jvp(f, (x,), (gv.namespace(x).ones_like(x),))[1]


def taylor(f):
    return gv.derivative(f)


def differentiate(f, modes):
    """Applies `modes` from the innermost to the outermost."""
    for mode in modes:
        f = mode(f)
    return f


def every_mix(order, modes=(reverse, forward)):
    """Parametrizes a test over `modes`, a tuple of `order` ways to differentiate."""
    mixes = list(itertools.product(modes, repeat=order))
    ids = ["-".join(mode.__name__ for mode in mix) for mix in mixes]
    return pytest.mark.parametrize("modes", mixes, ids=ids)
