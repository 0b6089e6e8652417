"""Rules for the ops that work through each row in order: recurrences, sorting and searching."""

from collections.abc import Callable

from gradvalve.compiler.kernels.kernel import Kernel, Routine
from gradvalve.compiler.kernels.ordering import BinarySearch, StableSort
from gradvalve.compiler.kernels.recurrence import Recurrence, RunningProduct
from gradvalve.compiler.lower.context import Lowering
from gradvalve.compiler.simplify.terms import Term
from gradvalve.compiler.views import View

LONGEST_SORTED_ROW = 1024
"""Beyond this, NumPy's vectorised sort more than repays the call out of native code."""


def along(view: View, term: Term) -> View:
    """The view with the term's axis last, run backward if the term says so."""
    axis = term.params.get("axis", len(view.shape) - 1)
    others = [other for other, length in enumerate(view.shape) if other != axis and length != 1]
    view = view.transposed([*others, axis])
    if term.params.get("reverse"):
        return view.sliced([*map(range, view.shape[:-1]), range(view.shape[-1])[::-1]])
    return view


def _by_rows(routine: Routine) -> Callable[..., View]:
    def rule(lowering: Lowering, term: Term, *operands: View) -> View:
        result = View.new(term.shape, term.dtype)
        views = (along(view, term) for view in (*operands, result))
        lowering.items.append(Kernel.writing(routine, *views))
        return result

    return rule


def _searchsorted(lowering: Lowering, term: Term, table: View, values: View) -> View:
    if not table.size:
        return View.constant(0, term.dtype).broadcast(term.shape)
    return _by_rows(BinarySearch(term.params["side"] == "right"))(lowering, term, table, values)


RULES: dict[str, Callable[..., View]] = {
    "cumprod": _by_rows(RunningProduct()),
    "recurrence": _by_rows(Recurrence()),
    "argsort": _by_rows(StableSort()),
    "searchsorted": _searchsorted,
}
