"""Explaining why a function of PyTorch or JAX has refused a tensor of the built-in engine.

A Python float or a NumPy array chooses the built-in engine, whatever the function goes on to call.
The frameworks' own messages for that, such as "must be Tensor, not Tensor", do not name the cause.
"""

import re

from gradvalve.errors import EngineError

_REFUSALS = {
    "torch": re.compile(r"must be Tensor, not (Tensor|Number)\b"),
    "jax": re.compile(r"gradvalve\.autodiff\.tensor\..*(JAX|at position|abstract array)", re.S),
}


def explain_refusal(error: TypeError) -> None:
    """Raise `EngineError` from `error`, if that is a framework's refusal of a built-in tensor."""
    for engine, refusal in _REFUSALS.items():
        if refusal.search(str(error)):
            raise EngineError(
                "Python floats and NumPy arrays choose the numpy engine, but the function passed "
                f"one to {engine}. Give it {engine} arrays, as with gv.convert(x, {engine!r}), or "
                "compute with gv.namespace."
            ) from error
