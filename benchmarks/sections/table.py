"""The `embedding` step with a table ten times the size: a sparse step should not notice.

The larger table and its two moments take 7.7 GB.
"""

from functools import partial

from benchmarks.contenders import CONTENDERS
from benchmarks.race import race, time_ratio
from benchmarks.report import Table, Target, milliseconds, number
from benchmarks.workloads import WORKLOADS

TITLE = "A larger embedding table"
THE_SAME = 1.2


def cases(choice):
    embedding = WORKLOADS["embedding"]

    def entries(name):
        usual = embedding.entry(name)
        return [
            usual._replace(label="usual"),
            usual._replace(label="tenfold", sizes={"rows": 10_000_000}),
        ]

    return {
        CONTENDERS[name].title: partial(race, entries(name), embedding.tolerance, choice.pace)
        for name in choice.contenders or ("gradvalve", "gradvalve-eager")
        if name not in embedding.absent
    }


def tables(measured):
    rows = [
        [
            name,
            milliseconds(figures, "usual"),
            milliseconds(figures, "tenfold"),
            number(time_ratio(figures, "tenfold", "usual")),
        ]
        for name, figures in measured.items()
    ]
    header = ["Contender", "1,000,000 rows", "10,000,000 rows", "Ratio"]
    return [Table("Median milliseconds an `embedding` step.", header, rows)]


def targets(measured):
    for name, figures in measured.items():
        claim = f"`embedding`, {name}: growth of time with ten times the table"
        yield Target(claim, time_ratio(figures, "tenfold", "usual"), "at most", THE_SAME)
