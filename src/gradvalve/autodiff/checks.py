"""Errors that depend on the contents of an array, raised in compiled code too."""

from gradvalve.autodiff.tensor import Tensor, known_contents, unwrap_finished
from gradvalve.autodiff.variable import StateTrace
from gradvalve.typing import Array


def require(condition: Array, error: type[Exception], text: str) -> bool:
    """Raise `error(text)`, now or when the compiled code runs, unless the scalar is true.

    Returns False, having checked nothing, if `condition` is batched.
    """
    condition = unwrap_finished(condition)
    if isinstance(condition, Tensor) and isinstance(condition.owner, StateTrace):
        condition.owner.require(condition, error, text)
        return True
    known = known_contents(condition)
    if known is not None and not known:
        raise error(text)
    return known is not None
