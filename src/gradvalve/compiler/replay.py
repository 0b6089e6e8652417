"""Running a graph through NumPy, node by node: the oracle for the compiler."""

from collections.abc import Mapping, Sequence

import numpy as np

from gradvalve.compiler.graph import Computation, Node, ancestors
from gradvalve.typing import Array


def evaluate(roots: Sequence[Node], inputs: Mapping[Node, Array]) -> list[Array]:
    """The values of `roots`. They may share memory with the inputs, and with each other."""
    nodes = ancestors(roots)
    last_user = {operand: node for node in nodes for operand in node.inputs}
    wanted = set(roots)
    values = dict(inputs)
    with np.errstate(all="ignore"):
        for node in nodes:
            if node.op is not None:
                operands = [values[operand] for operand in node.inputs]
                values[node] = node.op.evaluate(*operands, **node.params)
            elif node.value is not None:
                values[node] = node.value
            for operand in set(node.inputs) - wanted:
                if last_user[operand] is node:
                    del values[operand]
    return [values[root] for root in roots]


def replay(computation: Computation, inputs: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """The outputs and the new values of the updated inputs, each a new C-contiguous array."""
    given = dict(zip(computation.inputs, inputs, strict=True))
    for check in computation.checks:
        if not evaluate([check.condition], given)[0]:
            raise check.error(check.text)
    roots = [*computation.outputs, *computation.updates.values()]
    results = [np.array(value, order="C") for value in evaluate(roots, given)]
    return results[: len(computation.outputs)], results[len(computation.outputs) :]
