"""Batching: a trace whose values carry one more axis, always the first, than their tensors show."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradvalve.autodiff.custom import Arrays, Custom, CustomRule, FlatFunction
from gradvalve.autodiff.op import Op, Params
from gradvalve.autodiff.ops.layout import broadcast_to
from gradvalve.autodiff.tensor import Tensor, is_differentiated, snapshot, unwrap_finished
from gradvalve.autodiff.trace import Trace
from gradvalve.typing import Array


class BatchTrace(Trace):
    """Applies each op to a whole batch at once, by the op's batching rule."""

    name = "vmap"
    holds_values = False

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def watch(self, value: Array) -> Tensor:
        """One example of `value`, whose first axis is the batch."""
        return Tensor(snapshot(value), self, True, value.shape[1:], value.dtype)

    def whole(self, x: Array) -> Array:
        """The batch of which `x` is one example."""
        x = unwrap_finished(x)
        if isinstance(x, Tensor) and x.owner is self:
            return x.value
        return broadcast_to(x, shape=(self.size, *x.shape))

    def apply(self, op: Op, args: Sequence[Array], params: Params) -> Array:
        values, tags = self.split(args)
        out = op.batch(values, [tag is not None for tag in tags], params)
        return self.watch(out)

    def apply_custom(self, custom: Custom, args: Sequence[Array]) -> Arrays:
        values, tags = self.split(args)
        batched = [tag is not None for tag in tags]
        size = self.size

        def function(arrays: Arrays) -> Arrays:
            return _mapped(custom.function, arrays, batched, size)

        def mapped_rule(rule: CustomRule | None, *, forward: bool) -> CustomRule | None:
            return rule and _mapped_rule(rule, batched, size, forward=forward)

        whole = replace(
            custom,
            function=function,
            takes_rows=False,
            vjp=mapped_rule(custom.vjp, forward=False),
            jvp=mapped_rule(custom.jvp, forward=True),
        )
        return [self.watch(out) for out in whole.beneath(self, values)]


def _mapped_rule(rule: CustomRule, batched: list[bool], size: int, *, forward: bool) -> CustomRule:
    """`rule` for a batch. The sweep sums the gradient of an argument that has no batch axis."""

    def mapped(seeds: Arrays, outs: Arrays, args: Arrays) -> Arrays:
        first, second = len(seeds), len(seeds) + len(outs)
        has_axis = (batched if forward else [True] * first) + [True] * len(outs)
        has_axis += batched[: len(args)]

        def flat(parts: Arrays) -> Arrays:
            return rule(parts[:first], parts[first:second], parts[second:])

        return _mapped(flat, [*seeds, *outs, *args], has_axis, size)

    return mapped


def _mapped(function: FlatFunction, arrays: Arrays, batched: Sequence[bool], size: int) -> Arrays:
    """`function` over a batch: on tensors if it takes them, and otherwise example by example."""
    present = [array is not None and has for array, has in zip(arrays, batched, strict=True)]
    pairs = list(zip(arrays, present, strict=True))
    try:
        with BatchTrace(size) as trace:
            outs = function([trace.watch(array) if has else array for array, has in pairs])
            return [None if out is None else trace.whole(out) for out in outs]
    except Exception:
        # Opaque code refuses a tensor in many ways. A real fault is raised again on plain arrays.
        if size == 0 or any(isinstance(array, Tensor) for array in arrays):
            raise
    rows = [function([array[row] if has else array for array, has in pairs]) for row in range(size)]
    return [None if column[0] is None else np.stack(column) for column in zip(*rows, strict=True)]


def opaque_rule(rule: CustomRule, name: str) -> CustomRule:
    """`rule`, made to work under `vmap` and `jit` even if it takes only plain arrays."""

    def attempt(seeds: Arrays, outs: Arrays, args: Arrays) -> Arrays:
        parts = [*seeds, *outs, *args]
        if not any(isinstance(part, Tensor) for part in parts) or any(
            map(is_differentiated, parts)
        ):
            return rule(seeds, outs, args)
        first, second = len(seeds), len(seeds) + len(outs)
        is_zero: list[Any] = []

        def function(arrays: Arrays) -> Arrays:
            given = iter(arrays)
            filled = [None if part is None else next(given) for part in parts]
            results = rule(filled[:first], filled[first:second], filled[second:])
            is_zero[:] = [result is None for result in results]
            return [result for result in results if result is not None]

        dense = iter(Custom(name, function)([part for part in parts if part is not None]))
        return [None if zero else next(dense) for zero in is_zero]

    return attempt
