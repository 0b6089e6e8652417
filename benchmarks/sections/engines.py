"""What it costs to take `muzero`'s gradient through gradvalve on PyTorch and on JAX."""

from functools import partial

from benchmarks.race import Entry, race, time_ratio
from benchmarks.report import Table, Target, milliseconds, number
from benchmarks.workloads import WORKLOADS

TITLE = "Through gradvalve on PyTorch and JAX"
ENGINES = {"eager PyTorch": "torch", "jax.jit": "jax"}


def cases(choice):
    muzero = WORKLOADS["muzero"]

    def entries(engine):
        return [
            muzero.entry(engine)._replace(label="native"),
            Entry("through", f"through_{engine}", {}, "muzero", {}),
            Entry("portable", f"through_{engine}", {"portable": True}, "muzero", {}),
        ]

    return {
        name: partial(race, entries(engine), muzero.tolerance, choice.closer_pace())
        for name, engine in ENGINES.items()
    }


def tables(measured):
    rows = [
        [
            name,
            milliseconds(figures, "native"),
            milliseconds(figures, "through"),
            number(time_ratio(figures, "through", "native")),
            milliseconds(figures, "portable"),
            number(time_ratio(figures, "portable", "native")),
        ]
        for name, figures in measured.items()
    ]
    caption = (
        "Median milliseconds a `muzero` step. *Through gradvalve* is the native model with "
        "gradvalve's valves and gradient; *portable* is the one model written for all engines."
    )
    header = ["Engine", "Native", "Through gradvalve", "Ratio", "Portable", "Ratio"]
    return [Table(caption, header, rows)]


def targets(measured):
    for name, figures in measured.items():
        claim = f"`muzero` on {name}: time through gradvalve over native"
        yield Target(claim, time_ratio(figures, "through", "native"), "at most", 1.1)
