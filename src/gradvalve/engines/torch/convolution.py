"""Convolution and pooling on PyTorch.

Its own `max_pool2d` is not used, since it gives a tie's whole gradient to the first of the values.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from gradvalve.engines.convolution import Convolution, Padding, Window


class _TorchConvolution(Convolution):
    def conv2d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        window: Window,
        padding: Padding,
        groups: int,
    ) -> Tensor:
        (top, bottom), (left, right) = padding
        if top != bottom or left != right:
            x = functional.pad(x, (0, right - left, 0, bottom - top))
        return functional.conv2d(
            x, weight, bias, window.stride, (top, left), window.dilation, groups
        )

    def max_pool2d(self, x: Tensor, window: Window, padding: Padding) -> Tensor:
        if padding != ((0, 0), (0, 0)):
            x = functional.pad(x, (*padding[1], *padding[0]), value=-math.inf)
        rows, columns = window.fitting(0, x.shape[2]), window.fitting(1, x.shape[3])
        if window.stride == window.size and window.dilation == (1, 1):
            height, width = window.size
            covered = x[:, :, : rows * height, : columns * width]
            return covered.reshape(*x.shape[:2], rows, height, columns, width).amax((3, 5))
        # `unfold` would be shorter, but `vmap` has no rule for its gradient.
        return torch.stack([x[:, :, *place] for place in window.slices(x.shape[2:])]).amax(0)


CONVOLUTION = _TorchConvolution()
