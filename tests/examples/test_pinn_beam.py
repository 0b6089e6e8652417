"""The beam: its closed form solves the equation, and a short run comes near it."""

import mpmath
import numpy as np

import pinn_beam
from support.examples import short_run


def test_the_closed_form_is_the_load_integrated_against_the_beams_response():
    def deflection(x):
        """A unit load at s bends a cantilever by near² (3 far - near) / 6."""

        def response(s):
            near, far = min(x, s), max(x, s)
            return mpmath.sin(mpmath.pi * s) * near**2 * (3 * far - near) / 6

        return float(mpmath.quad(response, [0, x, 1]))

    points = [0.2, 0.5, 0.9]
    np.testing.assert_allclose(pinn_beam.exact(np.array(points)), [*map(deflection, points)])


def test_the_loss_is_zero_at_the_closed_form_and_counts_each_condition():
    def loss(extra):
        return pinn_beam.beam_loss(lambda x: pinn_beam.exact(x) + extra(x), pinn_beam.POINTS)

    assert loss(lambda x: 0) < 1e-12
    np.testing.assert_allclose(loss(lambda x: x**2), 2**2, rtol=1e-5)
    np.testing.assert_allclose(loss(lambda x: (x - 1) ** 3), 6**2, rtol=1e-5)
    np.testing.assert_allclose(loss(lambda x: (x - 1) ** 4), 24**2, rtol=1e-5)


def test_a_short_run_comes_near_the_closed_form(tmp_path):
    results = short_run(pinn_beam, tmp_path)
    assert results["relative_error"] < 0.05
    assert results["compilations"] == 1
