"""Stopping at the first gradient that is not finite."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gradvalve.engines import engines_in_use


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """Raise `NonFiniteError`, with the op and your line, at the first NaN or infinite gradient.

    Open it around both the forward and the backward pass. It watches reverse mode on this thread,
    and is slow: functions under `gv.jit` run uncompiled. On PyTorch and JAX it cannot see into the
    frameworks' own compilers or `vmap`, and on JAX it looks only once a result is not finite.

    >>> import numpy as np, gradvalve as gv
    >>> with detect_anomaly():  # doctest: +ELLIPSIS
    ...     gv.grad(lambda x: np.sum(np.sqrt(x)))(np.zeros(2))
    Traceback (most recent call last):
    gradvalve.errors.NonFiniteError: detect_anomaly: a gradient became NaN or infinite in sqrt, ...
    """
    with ExitStack() as watches:
        for engine in engines_in_use():
            watches.enter_context(engine.watch_gradients())
        yield
