"""Convolution and pooling on the built-in engine, whose ops take the channels last.

The transposes around them are views, so a stack of layers stays channels-last in memory.
"""

import numpy as np

from gradvalve.autodiff.numpy_api.operands import operand
from gradvalve.autodiff.ops.convolution import convolve
from gradvalve.autodiff.ops.elementwise import add
from gradvalve.autodiff.ops.layout import reshaped, set_slice, slice_, transpose, unslice
from gradvalve.autodiff.ops.reductions import max_
from gradvalve.autodiff.ops.windows import windows
from gradvalve.engines.convolution import Convolution, Padding, Window
from gradvalve.typing import Array


def _channels_last(x: Array, padding: Padding, fill: float) -> Array:
    image = transpose(operand(x), axes=(0, 2, 3, 1))
    if padding == ((0, 0), (0, 0)):
        return image
    margins = list(zip(image.shape, ((0, 0), *padding, (0, 0)), strict=True))
    shape = tuple(before + length + after for length, (before, after) in margins)
    ranges = tuple(range(before, before + length) for length, (before, _) in margins)
    if fill == 0:
        return unslice(image, ranges=ranges, shape=shape)
    return set_slice(np.broadcast_to(image.dtype.type(fill), shape), image, ranges=ranges)


def _channels_first(image: Array) -> Array:
    return transpose(image, axes=(0, 3, 1, 2))


def _windows(image: Array, window: Window) -> Array:
    if window.stride != window.size or window.dilation != (1, 1):
        return windows(image, window=window)
    # Windows that tile the image are a reshape, whose gradient needs no sums.
    shape = window.shape(image.shape)
    covered = (shape[0], shape[1] * shape[2], shape[3] * shape[4], shape[5])
    if covered != image.shape:
        image = slice_(image, ranges=tuple(map(range, covered)))
    return reshaped(image, shape)


class _NumpyConvolution(Convolution):
    def conv2d(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        window: Window,
        padding: Padding,
        groups: int,
    ) -> Array:
        image = _channels_last(x, padding, 0)
        outputs, inputs = weight.shape[:2]
        grouped = reshaped(operand(weight), (groups, outputs // groups, inputs, *window.size))
        result = convolve(
            reshaped(image, (*image.shape[:3], groups, inputs)),
            transpose(grouped, axes=(3, 4, 0, 2, 1)),
            window=window,
        )
        result = reshaped(result, (*result.shape[:3], outputs))
        return _channels_first(result if bias is None else add(result, operand(bias)))

    def max_pool2d(self, x: Array, window: Window, padding: Padding) -> Array:
        largest = max_(_windows(_channels_last(x, padding, -np.inf), window), axes=(2, 4))
        examples, rows, _, columns, _, channels = largest.shape
        return _channels_first(reshaped(largest, (examples, rows, columns, channels)))


CONVOLUTION = _NumpyConvolution()
