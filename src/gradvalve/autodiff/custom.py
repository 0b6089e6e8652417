"""A function of several arrays that brings its own rules.

Differentiating traces strip their layers before the function runs, so it may be opaque, such as a
SciPy routine. Batching and staging try it on their own tensors first, and fall back to calling it
on plain arrays. The rules run on stripped values, so higher orders differentiate the rules.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gradvalve.autodiff.op import newest_trace, without_layer
from gradvalve.autodiff.tensor import Tensor, unwrap_finished
from gradvalve.autodiff.trace import Trace
from gradvalve.errors import NotDifferentiableError, TraceError
from gradvalve.typing import Array

Arrays: TypeAlias = list[Array]
FlatFunction: TypeAlias = Callable[[Arrays], Arrays]
CustomRule: TypeAlias = Callable[[Arrays, Arrays, Arrays], Arrays]


@dataclass(frozen=True)
class Custom:
    """`function(args)`, with `vjp(heads, outs, args)` and `jvp(tangents, outs, args)`.

    None stands for zero in what the rules take and give.
    """

    name: str
    function: FlatFunction
    vjp: CustomRule | None = None
    jvp: CustomRule | None = None
    keeps_values: bool = True
    """If false, `vjp` is given empty lists for `outs` and `args`, and the sweep keeps nothing."""
    takes_rows: bool = False
    """Whether `vjp` takes a head that touches few rows as a `RowSparse`, and may give one."""

    def __call__(self, args: Sequence[Array]) -> Arrays:
        trace = newest_trace(args)
        if trace is None:
            return self.function(list(args))
        if trace.finished:
            return self(without_layer(trace, args))
        return trace.apply_custom(self, args)

    def beneath(self, trace: Trace, values: Sequence[Array]) -> Arrays:
        """The results for `values`, from which `trace` has stripped its layer."""
        return self.older_than(trace, self(values))

    def older_than(self, trace: Trace, results: Sequence[Array]) -> Arrays:
        """`results`, having checked that no closure has brought `trace` back into them."""
        results = [unwrap_finished(result) for result in results]
        if any(isinstance(each, Tensor) and each.owner.level >= trace.level for each in results):
            raise TraceError(
                f"{self.name}: the function or its rule closes over a value that is being "
                "differentiated or batched, which the rule knows nothing of. Pass that value "
                "as an argument, or close over gv.stop_gradient(value)."
            )
        return results

    def pull(self, heads: Arrays, outs: Arrays, args: Arrays) -> Arrays:
        """Apply the reverse rule."""
        if self.vjp is None:
            raise NotDifferentiableError(
                f"{self.name} cannot be differentiated. Write it in NumPy functions that "
                "gradvalve supports, or give it a gv.custom_gradient of its own."
            )
        return self.vjp(heads, outs, args)

    def push(self, tangents: Arrays, outs: Arrays, args: Arrays) -> Arrays:
        """Apply the forward rule."""
        if self.jvp is None:
            raise NotDifferentiableError(
                f"{self.name} has no forward-mode rule, so jvp and derivative cannot pass "
                "through it. Use reverse mode (grad, vjp), or gv.custom_gradient with a jvp."
            )
        return self.jvp(tangents, outs, args)
