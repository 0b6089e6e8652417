"""Each training workload at sizes that are no multiple of a vector: a lead must not need them."""

from functools import partial

from benchmarks.contenders import CONTENDERS
from benchmarks.race import figure, race, time_ratio
from benchmarks.report import ABSENT, Table, Target, milliseconds, number, quotient
from benchmarks.sections.speed import fastest_peer

TITLE = "Slightly different sizes"
ABOUT_AS_WELL = 0.8


def cases(choice):
    def entries(workload):
        field = choice.field(workload, [workload.rival, "gradvalve"])
        nearby = [workload.entry(name, "nearby", workload.nearby) for name in field]
        return nearby + [workload.entry(name) for name in field]

    return {
        name: partial(race, entries(workload), workload.tolerance, choice.pace)
        for name, workload in choice.workloads.items()
        if workload.nearby
    }


def rival_and_leads(figures):
    """The peer, and gradvalve's lead over it at the usual sizes and at the nearby ones."""
    rival = fastest_peer({label: figures[label] for label in figures if label in CONTENDERS})
    usual = time_ratio(figures, rival, "gradvalve")
    return rival, usual, time_ratio(figures, f"{rival} nearby", "gradvalve nearby")


def tables(measured):
    rows = []
    for name, figures in measured.items():
        rival, usual, nearby = rival_and_leads(figures)
        sizes = figure(figures, "gradvalve nearby", "sizes") or {}
        rows.append(
            [
                f"`{name}`: " + ", ".join(f"{size} {value}" for size, value in sizes.items()),
                milliseconds(figures, "gradvalve nearby"),
                CONTENDERS[rival].title if rival else ABSENT,
                milliseconds(figures, f"{rival} nearby"),
                number(nearby),
                number(usual),
            ]
        )
    header = ["Workload", "gradvalve jit", "Peer", "Its time", "Lead", "Lead at the usual sizes"]
    return [Table("Median milliseconds a step.", header, rows)]


def targets(measured):
    for name, figures in measured.items():
        _, usual, nearby = rival_and_leads(figures)
        claim = f"`{name}`: share of the lead kept at nearby sizes"
        yield Target(claim, quotient(nearby, usual), "at least", ABOUT_AS_WELL)
