"""What a type checker tells a caller. An ignored error that is not reported is itself an error."""

from typing import assert_type

import gradvalve as gv


def loss(weight: float, *, name: str) -> float:
    return weight * len(name)


def correct_calls() -> None:
    gv.grad(loss)(1.0, name="w")
    assert_type(gv.jit(loss)(1.0, name="w"), float)
    assert_type(gv.jit(gv.grad(loss)).compilations, int)


def mistaken_calls() -> None:
    gv.grad(loss)(1.0)  # type: ignore[call-arg]
    gv.grad(loss)(1.0, name=2)  # type: ignore[arg-type]
    gv.value_and_grad(loss)("1", name="w")  # type: ignore[arg-type]
    gv.jit(loss)(1.0, label="w")  # type: ignore[call-arg]
    gv.jit(gv.grad(loss))(1.0, name=2)  # type: ignore[arg-type]
