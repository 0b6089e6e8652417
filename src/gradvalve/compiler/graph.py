"""A staged program: a graph of ops whose equal nodes are shared as they are made."""

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gradvalve.autodiff.dtypes import DType
from gradvalve.autodiff.op import Op, Params
from gradvalve.autodiff.ops.layout import broadcast_to
from gradvalve.typing import Array, Shape


@dataclass(eq=False, slots=True)
class Node:
    """An input (no op, no value), a constant (no op), or an op applied to earlier nodes."""

    number: int
    """Rises in the order of making, which is an order in which the nodes can be computed."""
    op: Op | None
    inputs: tuple["Node", ...]
    params: Params
    shape: Shape
    dtype: DType
    value: Array | None = None
    """A constant's contents: C-contiguous and read-only."""

    def __repr__(self) -> str:
        name = self.op.name if self.op else "input" if self.value is None else "constant"
        operands = ", ".join(f"%{each.number}" for each in self.inputs)
        return f"%{self.number} = {name}({operands}): {self.dtype}{list(self.shape)}"


class Check(NamedTuple):
    """A boolean scalar that must be true, and what to raise if it is not."""

    condition: Node
    error: type[Exception]
    text: str


class Graph:
    """Makes nodes. Asking twice for the same constant, or op and operands, gives the same node."""

    def __init__(self) -> None:
        self._shared: dict[Hashable, Node] = {}
        self._count = 0

    def _make(self, *fields: Any) -> Node:
        self._count += 1
        return Node(self._count, *fields)

    def input(self, shape: Shape, dtype: DType) -> Node:
        """A new input."""
        return self._make(None, (), {}, shape, dtype)

    def constant(self, value: Array) -> Node:
        """A copy of `value`. One that repeats along an axis is a broadcast of something smaller."""
        array = np.asarray(value)
        compact = _without_repeats(array)
        key = compact.shape, compact.dtype, _digest(compact)
        if key not in self._shared:
            kept = np.array(compact, order="C")
            kept.flags.writeable = False
            self._shared[key] = self._make(None, (), {}, kept.shape, kept.dtype, kept)
        node = self._shared[key]
        return (
            node if node.shape == array.shape else self.apply(broadcast_to, node, shape=array.shape)
        )

    def apply(self, op: Op, *inputs: Node, **params: Any) -> Node:
        """The result of `op`. Its operands must already have the dtypes that it computes in."""
        key = op, inputs, tuple(sorted(params.items()))
        node = self._shared.get(key)
        if node is None:
            shape, dtype = op.infer(*inputs, **params)
            node = self._shared[key] = self._make(op, inputs, params, tuple(shape), dtype)
        return node


def _digest(array: Array) -> bytes:
    contents: bytes = array.tobytes()
    return contents if len(contents) <= 64 else hashlib.blake2b(contents).digest()


def _without_repeats(array: Array) -> Array:
    if array.size <= 1:
        return array
    compact = array[tuple(slice(1) if stride == 0 else slice(None) for stride in array.strides)]
    if array.itemsize <= 8:
        bits = compact.view(f"u{array.itemsize}")
        if (bits == bits.flat[0]).all():
            return np.asarray(compact.flat[0])
    return compact


def ancestors(roots: Iterable[Node]) -> list[Node]:
    """`roots` and all that they need, in an order in which they can be computed."""
    found = set(roots)
    pending = list(found)
    while pending:
        for node in pending.pop().inputs:
            if node not in found:
                found.add(node)
                pending.append(node)
    return sorted(found, key=lambda node: node.number)


@dataclass
class Computation:
    """What one call of a compiled function does."""

    graph: Graph
    inputs: list[Node]
    outputs: list[Node]
    updates: dict[Node, Node] = field(default_factory=dict)
    """From each input that is an assigned Variable to its new value."""
    checks: list[Check] = field(default_factory=list)

    def roots(self) -> list[Node]:
        """The nodes that a call must compute."""
        return [*self.outputs, *self.updates.values(), *(check.condition for check in self.checks)]

    def nodes(self) -> list[Node]:
        """Every node that is needed, in an order in which they can be computed."""
        return ancestors(self.roots())

    def fingerprint(self) -> tuple[Any, ...]:
        """Equal for two computations only if they compute the same."""
        nodes = [
            *self.inputs,
            *(node for node in self.nodes() if node.op or node.value is not None),
        ]
        place = {node: position for position, node in enumerate(nodes)}

        def places(some: Sequence[Node]) -> tuple[int, ...]:
            return tuple(place[node] for node in some)

        def described(node: Node) -> Hashable:
            contents = None if node.value is None else _digest(node.value)
            params = tuple(sorted(node.params.items()))
            return node.op, places(node.inputs), params, node.shape, node.dtype, contents

        return (
            tuple(map(described, nodes)),
            places(self.roots()),
            places(list(self.updates)),
            tuple(check[1:] for check in self.checks),
        )
