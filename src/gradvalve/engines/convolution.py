"""Convolution and pooling, which each engine does in its own way.

Arguments are already checked: floating arrays of one engine and dtype, images with the axes
(example, channel, row, column), and at least one window that fits.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

from gradvalve.autodiff.ops.windows import Pair, Window
from gradvalve.memo import memoized
from gradvalve.typing import Array

__all__ = ["Convolution", "Padding", "Pair", "Window", "convolution_named"]

Padding: TypeAlias = tuple[Pair, Pair]
"""The rows added above and below an image, and the columns added to its left and right."""


class Convolution(ABC):
    """The image kernels of one engine."""

    @abstractmethod
    def conv2d(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        window: Window,
        padding: Padding,
        groups: int,
    ) -> Array:
        """Correlate `x`, padded with zeros, with filters (output, input, row, column)."""

    @abstractmethod
    def max_pool2d(self, x: Array, window: Window, padding: Padding) -> Array:
        """Return each window's maximum, padding with -infinity. Ties share the gradient equally."""


def _load(name: str) -> Convolution:
    convolution: Convolution
    if name == "numpy":
        from gradvalve.engines.numpy.convolution import CONVOLUTION as convolution
    elif name == "torch":
        from gradvalve.engines.torch.convolution import CONVOLUTION as convolution
    else:
        from gradvalve.engines.jax.convolution import CONVOLUTION as convolution
    return convolution


convolution_named: Callable[[str], Convolution] = memoized(_load, {})
"""Returns the image kernels of the engine that has this name."""
