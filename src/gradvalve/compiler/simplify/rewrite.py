"""The walk that turns a staged computation into simplified terms."""

import functools

from gradvalve.compiler.graph import Computation, Node
from gradvalve.compiler.simplify import arithmetic, indexing, sorting, structure
from gradvalve.compiler.simplify.terms import Simplified, Term, Terms

_RULES = {**arithmetic.RULES, **structure.RULES, **indexing.RULES}


def simplify(computation: Computation) -> Simplified:
    """The same computation, as terms."""
    terms = Terms(_RULES)
    made: dict[Node, Term] = {
        node: terms.new("input", (), {"position": position}, node.shape, node.dtype)
        for position, node in enumerate(computation.inputs)
    }
    nodes = computation.nodes()
    sorts = sorting.sorts_of_values(nodes, computation.roots())
    for node in nodes:
        if node in sorts:
            made[node] = sorting.sorted_by_numpy(terms, made[node.inputs[0]], sorts[node])
        elif node.op is not None:
            made[node] = terms.apply(node.op.name, *(made[n] for n in node.inputs), **node.params)
        elif node.value is not None:
            made[node] = terms.constant(node.value)
    for check in computation.checks:
        terms.require(made[check.condition], functools.partial(check.error, check.text))
    return Simplified(
        outputs=[made[node] for node in computation.outputs],
        updates={
            made[old].params["position"]: made[new] for old, new in computation.updates.items()
        },
        requirements=list(terms.requirements.values()),
    )
