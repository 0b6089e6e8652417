"""A framework's function, given the built-in engine's values, gets an error that says so."""

import numpy as np
import pytest

import gradvalve as gv

CALLS = {
    "grad of a float": lambda f: gv.grad(f)(1.0),
    "jvp": lambda f: gv.jvp(f, (np.ones(2),), (np.ones(2),)),
    "derivative": lambda f: gv.derivative(f, 2)(np.ones(2)),
    "vmap": lambda f: gv.vmap(f)(np.ones(2)),
}


@pytest.mark.parametrize("engine", ["torch", "jax"], indirect=True)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("name", ["sin", "exp"])
def test_the_error_names_the_engine_and_the_way_out(engine, call, name):
    with pytest.raises(gv.EngineError, match=rf"gv.convert\(x, '{engine.name}'\)"):
        call(getattr(engine.xp, name))


def test_another_type_error_is_left_alone():
    with pytest.raises(TypeError, match="has no len") as caught:
        gv.grad(lambda x: len(3))(1.0)
    assert not isinstance(caught.value, gv.EngineError)
