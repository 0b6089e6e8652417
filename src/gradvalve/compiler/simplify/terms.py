"""Terms: the compiler's own copy of a graph, which is rewritten as it is built.

`Terms.apply` folds constants, tries the op's rewrite rule, and shares equal terms. Rules build
their results through `apply` too, so one walk over the staged graph reaches a fixed point.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np

from gradvalve.autodiff.op import OPS
from gradvalve.compiler.codegen.elementwise import ELEMENTWISE
from gradvalve.compiler.codegen.values import is_native
from gradvalve.typing import Shape

Rule: TypeAlias = Callable[..., "Term | None"]
ErrorMaker: TypeAlias = Callable[..., Exception]

_FOLDED = frozenset([*ELEMENTWISE, "astype", "reshape", "sum", "max", "min", "concatenate"])
_LARGEST_FOLDED = 1 << 16


@dataclasses.dataclass(eq=False, slots=True)
class Term:
    """One array. `order` is its place in the program, which is kept as the user wrote it."""

    op: str
    inputs: tuple[Term, ...]
    params: dict[str, Any]
    shape: Shape
    dtype: np.dtype[Any]
    order: float
    evaluate: Callable[..., Any] | None = None

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def unbroadcast(self) -> Term:
        """The term that this one repeats, or itself."""
        return self.inputs[0] if self.op == "broadcast_to" else self

    def number(self) -> Any:
        """The one value of all its elements, if that is known; else None."""
        term = self.unbroadcast()
        return term.params["value"].item() if term.op == "constant" and term.size == 1 else None


@dataclasses.dataclass(frozen=True)
class Requirement:
    """A boolean scalar that must be true. Without an error, it guards a speculation.

    The error is made from the values of the `evidence`: terms that the condition is computed from.
    """

    condition: Term
    error: ErrorMaker | None
    evidence: tuple[Term, ...] = ()


@dataclasses.dataclass
class Simplified:
    """A computation in terms. `updates` gives the new values of inputs, by their position."""

    outputs: list[Term]
    updates: dict[int, Term]
    requirements: list[Requirement]

    def terms(self) -> list[Term]:
        """Every term that is needed, each after its inputs."""
        conditions = [requirement.condition for requirement in self.requirements]
        needed = ancestors([*self.outputs, *self.updates.values(), *conditions])
        return sorted(needed, key=lambda term: term.order)


def ancestors(roots: list[Term]) -> set[Term]:
    """These terms and all that they are computed from."""
    found, waiting = set(roots), list(roots)
    while waiting:
        for term in waiting.pop().inputs:
            if term not in found:
                found.add(term)
                waiting.append(term)
    return found


class Terms:
    """Makes terms."""

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self._rules = rules
        self._known: dict[Hashable, Term] = {}
        self._count = 0
        self.requirements: dict[Term, Requirement] = {}

    def new(
        self,
        op: str,
        inputs: tuple[Term, ...],
        params: dict[str, Any],
        shape: Shape,
        dtype: np.dtype[Any],
        evaluate: Callable[..., Any] | None = None,
    ) -> Term:
        """A term that is neither rewritten nor shared."""
        self._count += 1
        return Term(op, inputs, params, shape, dtype, self._count, evaluate)

    def constant(self, value: Any, dtype: np.dtype[Any] | None = None) -> Term:
        """A constant. Equal single numbers are one term."""
        array = np.asarray(value, dtype)
        if array.size != 1:
            return self.new("constant", (), {"value": array}, array.shape, array.dtype)
        key = array.dtype, array.tobytes()
        if key not in self._known:
            params = {"value": array.reshape(())}
            self._known[key] = self.new("constant", (), params, (), array.dtype)
        return self.broadcast(self._known[key], array.shape)

    def broadcast(self, term: Term, shape: Shape) -> Term:
        """`term`, repeated to a shape."""
        return term if term.shape == shape else self.apply("broadcast_to", term, shape=shape)

    def reshape(self, term: Term, shape: Shape) -> Term:
        """`term` in another shape."""
        return term if term.shape == shape else self.apply("reshape", term, shape=shape)

    def require(self, condition: Term, error: ErrorMaker, *evidence: Term) -> None:
        """Makes the program raise unless a boolean scalar is true."""
        if condition.number() is not True:
            self.requirements.setdefault(condition, Requirement(condition, error, evidence))

    def apply(self, op: str, *inputs: Term, **params: Any) -> Term:
        """The simplest known term for an op of the built-in engine."""
        key = op, inputs, *params.items()
        term = self._known.get(key)
        if term is None:
            shape, dtype = OPS[op].infer(*inputs, **params)
            term = self._folded(op, inputs, params, shape)
            # The rules count on the range and the precision of the dtypes that are compiled.
            if term is None and op in self._rules and all(is_native(t.dtype) for t in inputs):
                term = self._rules[op](self, *inputs, **params)
            if term is None:
                term = self.new(op, inputs, params, shape, np.dtype(dtype), OPS[op].evaluate)
            term = self._known[key] = self.broadcast(term, shape)
        return term

    def _folded(
        self, op: str, inputs: tuple[Term, ...], params: dict[str, Any], shape: Shape
    ) -> Term | None:
        if op not in _FOLDED or any(term.op != "constant" for term in inputs):
            return None
        if not 0 < math.prod(shape) <= _LARGEST_FOLDED or 0 in [term.size for term in inputs]:
            return None
        if op == "power" and inputs[0].dtype.kind != "f":  # It may raise, which is for the call.
            return None
        with np.errstate(all="ignore"):
            value = OPS[op].evaluate(*(term.params["value"] for term in inputs), **params)
        return self.constant(value)
