"""A write reaches exactly the arrays that it reaches in NumPy."""

import numpy as np
import pytest

import gradvalve as gv
from support.engines import assert_close

PROGRAMS = [
    "y[np.argmax(x[0])][1] = x[0, 0]",
    "row = y[np.argmax(x[0]), 1:]; row *= 2",
    "column = y[..., np.argmin(x[1])]; y[0] = 0; y = y * column[:, None]",
    "y[np.argmax(x[0])] += x[1]",
    "row = y[np.argmax(x, axis=1)]; row *= 2",
    "y[:, 0].ravel()[1] = 7",
    "y[:, 0].reshape(-1)[1] = 7",
    "y[1:].ravel()[1] = 7",
    "y.T.ravel('F')[1] = 7",
    "y = np.copy(y.T, 'C'); y.ravel()[1] = 7",
    "y = np.copy(y.T); y.ravel()[1] = 7",
    "y = y.T.astype(float, order='C'); y.ravel()[1] = 7",
    "z = np.zeros_like(y.T); z.ravel()[1] = 7; y = y + z",
    "z = np.ones_like(y, order='F'); z.T.ravel()[1] = 7; y = y + z",
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_write_shows_where_numpys_does(program):
    def function(x):
        names = {"np": np, "x": x, "y": x * 2}
        exec(program, names)
        return names["y"]

    x, direction = np.random.default_rng(0).normal(size=(2, 3, 3))
    slope = (function(x + 1e-6 * direction) - function(x - 1e-6 * direction)) / 2e-6

    def pushed(x):
        return gv.jvp(function, (x,), (direction,))

    batched = [each[0] for each in gv.vmap(pushed)(x[None])]
    for value, tangent in (pushed(x), gv.jit(pushed)(x), batched):
        assert_close(value, function(x))
        assert_close(tangent, slope, atol=1e-7)
