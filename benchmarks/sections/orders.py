"""The time of `derivative` by its order, beside JAX's Taylor mode."""

from functools import partial

from benchmarks.contenders import CONTENDERS
from benchmarks.race import figure, race, seconds
from benchmarks.report import Table, Target, milliseconds, number, quotient
from benchmarks.workloads import Workload

TITLE = "Derivatives by order"
ORDERS = (1, 2, 4, 8, 16)
FIELD = ("gradvalve", "gradvalve-eager", "jax-jet")
COMPOSITE = Workload(
    "composite",
    rival="jax-jet",
    lead=None,
    tolerance=1e-8,
    absent=tuple(name for name in CONTENDERS if name not in FIELD),
)


def cases(choice):
    def entries(order):
        field = choice.field(COMPOSITE, FIELD)
        return [COMPOSITE.entry(name, sizes={"order": order}) for name in field]

    return {
        str(order): partial(race, entries(order), COMPOSITE.tolerance, choice.pace)
        for order in ORDERS
    }


def tables(measured):
    def cell(figures, label):
        first = figure(figures, label, "first_call")
        compiles = first is not None and label != "gradvalve-eager"
        return milliseconds(figures, label) + (f" ({number(first)} s)" if compiles else "")

    rows = [
        [order, *(cell(figures, label) for label in FIELD)] for order, figures in measured.items()
    ]
    caption = (
        "Median milliseconds for a derivative of `exp(sin(x)) * tanh(x) / sqrt(1 + x * x)` at "
        "1,024 points in float64, with the first call in brackets."
    )
    return [Table(caption, ["Order", *(CONTENDERS[label].title for label in FIELD)], rows)]


def targets(measured):
    low, high = measured.get("4", {}), measured.get("16", {})
    for label in ("gradvalve", "gradvalve-eager"):
        claim = f"`derivative`, {CONTENDERS[label].title}: growth of time from order 4 to 16"
        yield Target(claim, quotient(seconds(high, label), seconds(low, label)), "at most", 4**2)
