"""Each training workload at ten times the batch: cost should grow no faster than the work."""

from functools import partial

from benchmarks.contenders import CONTENDERS, is_peer
from benchmarks.race import figure, race, time_ratio
from benchmarks.report import Table, Target, megabytes, milliseconds, number, quotient

TITLE = "Ten times the batch"
LARGE = "gradvalve tenfold"


def cases(choice):
    def entries(workload):
        field = choice.field(workload, [workload.rival, "gradvalve"])
        large = [workload.entry(name, "tenfold", workload.tenfold) for name in field]
        return large + [workload.entry(name) for name in field]

    return {
        name: partial(race, entries(workload), workload.tolerance, choice.pace)
        for name, workload in choice.workloads.items()
        if workload.tenfold
    }


def step_memory(figures, label):
    """What running the step adds to a process that has its libraries and data loaded."""
    peak = figure(figures, label, "peak_bytes")
    return peak and peak - figure(figures, label, "resident_bytes")


def tables(measured):
    rows = [
        [
            f"`{name}`, {CONTENDERS[label].title}",
            milliseconds(figures, label),
            milliseconds(figures, f"{label} tenfold"),
            number(time_ratio(figures, f"{label} tenfold", label)),
            megabytes(step_memory(figures, label)),
            megabytes(step_memory(figures, f"{label} tenfold")),
        ]
        for name, figures in measured.items()
        for label in sorted(figures.keys() & CONTENDERS, key=lambda name: (is_peer(name), name))
    ]
    caption = "The memory is what compiling and running add to a process that holds the data."
    header = ["Workload", "ms", "ms, tenfold", "Growth", "MB", "MB, tenfold"]
    return [Table(caption, header, rows)]


def targets(measured):
    for name, figures in measured.items():
        time = time_ratio(figures, LARGE, "gradvalve")
        memory = quotient(step_memory(figures, LARGE), step_memory(figures, "gradvalve"))
        yield Target(f"`{name}`: growth of time at ten times the batch", time, "at most", 10)
        yield Target(f"`{name}`: growth of memory at ten times the batch", memory, "at most", 10)
