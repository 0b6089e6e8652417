"""The errors that NumPy raises for bad values, under `vmap` and `jit` too."""

import numpy as np

from gradvalve.autodiff.batch import BatchTrace
from gradvalve.autodiff.checks import require
from gradvalve.autodiff.tensor import Tensor, unwrap_finished
from gradvalve.typing import Array


def require_all(truths: Array, error: type[Exception], text: str) -> None:
    """Raise `error(text)` unless every element is true, in every example of a batch."""
    truths = unwrap_finished(truths)
    while isinstance(truths, Tensor) and isinstance(truths.owner, BatchTrace):
        truths = unwrap_finished(truths.value)
    require(np.all(truths), error, text)
