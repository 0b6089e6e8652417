"""Python functions inside a graph, for the opaque routines that `custom_gradient` wraps.

A node has one result, so a callback packs its arrays into bytes, and other nodes take them out.
"""

import math
from collections.abc import Sequence

import numpy as np

from gradvalve.autodiff.custom import Custom
from gradvalve.autodiff.op import Op, Spec
from gradvalve.compiler.graph import Graph, Node
from gradvalve.errors import TraceError
from gradvalve.typing import Array

_BYTE = np.dtype(np.uint8)


def _byte_count(specs: Sequence[Spec]) -> int:
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)


def call_on_copies(custom: Custom, arrays: Sequence[Array]) -> list[Array]:
    """The function's results. It may keep or change its arguments: they are not the arena's."""
    return [np.asarray(out) for out in custom.function([np.array(each)[()] for each in arrays])]


def _call(*arrays: Array, custom: Custom, specs: tuple[Spec, ...]) -> Array:
    outs = call_on_copies(custom, arrays)
    found = tuple(Spec(out.shape, out.dtype) for out in outs)
    if found != specs:
        raise TraceError(
            f"{custom.name}: under jit the function must always return the shapes and dtypes of "
            f"its first call, {specs}, but it returned {found}. Call it outside jit."
        )
    return np.frombuffer(b"".join(out.tobytes() for out in outs), _BYTE)


def _unpack(packed: Array, start: int, spec: Spec) -> Array:
    return packed[start : start + _byte_count([spec])].copy().view(spec.dtype).reshape(spec.shape)


callback = Op("callback", _call, lambda *arrays, custom, specs: ((_byte_count(specs),), _BYTE))
callback_result = Op("callback_result", _unpack, lambda packed, start, spec: spec)


def staged_call(
    graph: Graph, custom: Custom, args: list[Node], examples: list[Array]
) -> list[Node]:
    """Nodes for the function's results, which look like `examples`."""
    specs = tuple(Spec(example.shape, example.dtype) for example in examples)
    packed = graph.apply(callback, *args, custom=custom, specs=specs)
    return [
        graph.apply(callback_result, packed, start=_byte_count(specs[:position]), spec=spec)
        for position, spec in enumerate(specs)
    ]
