"""The time of `accumulate`, beside the loop that one would write in its place."""

from functools import partial

from benchmarks.race import Entry, race, time_ratio
from benchmarks.report import Table, Target, milliseconds, number
from benchmarks.workloads import KINKED

TITLE = "Accumulation"


def pair(loop, accumulated):
    """Two entries, each given as its module and options."""
    sides = {"loop": loop, "accumulate": accumulated}
    return [Entry(label, *side, "micro_batches", {}) for label, side in sides.items()]


def built_in(compiled):
    options = {"compiled": compiled}
    return pair(("with_gradvalve", options | {"by_hand": True}), ("with_gradvalve", options))


def cases(choice):
    pairs = {
        "NumPy, eager": built_in(compiled=False),
        "NumPy, compiled": built_in(compiled=True),
        "PyTorch, eager": pair(("with_torch", {"compiled": False}), ("through_torch", {})),
    }
    pace = choice.closer_pace()
    return {name: partial(race, entries, KINKED, pace) for name, entries in pairs.items()}


def tables(measured):
    rows = [
        [
            name,
            milliseconds(figures, "loop"),
            milliseconds(figures, "accumulate"),
            number(time_ratio(figures, "accumulate", "loop")),
        ]
        for name, figures in measured.items()
    ]
    caption = "Median milliseconds for 32 micro-batches of 128 rows, on an MLP 256-256-256-10."
    return [Table(caption, ["Engine", "Hand-written loop", "`accumulate`", "Ratio"], rows)]


def targets(measured):
    for name, figures in measured.items():
        claim = f"`accumulate` on {name}: time over a hand-written loop"
        yield Target(claim, time_ratio(figures, "accumulate", "loop"), "at most", 1.05)
