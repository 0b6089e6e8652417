"""Tables and targets, as Markdown that also reads well in a terminal."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.race import seconds

RELATIONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
ABSENT = "-"


class Table(NamedTuple):
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def markdown(self) -> str:
        widths = [max(3, *map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
        lines = [self.caption, ""]
        for name, *cells in [self.header, rule, *self.rows]:
            figures = [cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)]
            lines.append(f"| {' | '.join([name.ljust(widths[0]), *figures])} |")
        return "\n".join(lines)


class Target(NamedTuple):
    """A claim that `measured` stands in `relation` to `bound`. None is a figure not measured."""

    claim: str
    measured: float | None
    relation: str
    bound: float

    @property
    def verdict(self) -> str:
        if self.measured is None:
            return "not measured"
        return "met" if RELATIONS[self.relation](self.measured, self.bound) else "MISSED"


def number(value: float | None, scale: float = 1.0) -> str:
    """Three significant digits, with no exponent."""
    if value is None:
        return ABSENT
    digits = np.format_float_positional(value * scale, 3, unique=False, fractional=False)
    return digits.rstrip(".")


def quotient(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or not denominator else numerator / denominator


def milliseconds(figures: dict, label: str | None) -> str:
    failed = "failure" in figures.get(label, {})
    return "failed" if failed else number(seconds(figures, label), 1e3)


def megabytes(size: float | None) -> str:
    return number(size, 1e-6)


def targets_table(targets: Sequence[Target]) -> Table:
    verdicts = [target.verdict for target in targets]
    counts = [f"{verdicts.count(verdict)} {verdict.lower()}" for verdict in dict.fromkeys(verdicts)]
    rows = [
        [claim, number(measured), f"{relation} {bound:.4g}", verdict]
        for (claim, measured, relation, bound), verdict in zip(targets, verdicts, strict=True)
    ]
    return Table(f"{', '.join(counts)}.", ["Claim", "Measured", "Target", "Verdict"], rows)
