"""Measure gradvalve beside PyTorch, JAX and autograd, and say which targets it meets.

The exit status is 1 if a contender crashed or gave other results than the rest. A missed target
does not change it: times depend on the machine.
"""

import argparse
import compileall
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import gradvalve
from benchmarks import results
from benchmarks.chart import chart
from benchmarks.choice import Choice
from benchmarks.contenders import CONTENDERS
from benchmarks.race import Pace
from benchmarks.sections import SECTIONS
from benchmarks.workloads import WORKLOADS

OUTPUT = Path("output", "benchmarks")
BY_WORKLOAD = ("speed", "batch", "sizes")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    for flag, names in {"sections": SECTIONS, "workloads": WORKLOADS}.items():
        add_names(parser, flag, names, "")
    add_names(parser, "contenders", CONTENDERS, "; for speed, batch, sizes, table and orders")
    parser.add_argument(
        "-q",
        "--quick",
        action="store_true",
        help="a few seconds a workload: the compiled step and one peer, and no files",
    )
    parser.add_argument(
        "--patient",
        action="store_true",
        help="add torch.compile on chain and update, where it compiles for minutes",
    )
    parser.add_argument("--rounds", type=int, help="turns for each contender; default: 7")
    parser.add_argument(
        "-o", "--output", type=Path, help=f"the folder to merge results into; default: {OUTPUT}"
    )
    parser.add_argument(
        "--report", action="store_true", help="measure nothing: print and draw the saved results"
    )
    options = parser.parse_args(arguments)
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not options.sections:
        narrowed = options.quick or options.workloads or options.contenders
        options.sections = ["speed"] if narrowed else list(SECTIONS)
    if options.workloads and not set(options.sections) & set(BY_WORKLOAD):
        parser.error(f"--workloads applies only to the sections {', '.join(BY_WORKLOAD)}")
    if options.output is None and (options.report or not options.quick):
        options.output = OUTPUT
    return options


def add_names(parser: argparse.ArgumentParser, flag: str, names: dict, remark: str) -> None:
    parser.add_argument(
        f"-{flag[0]}",
        f"--{flag}",
        nargs="+",
        choices=names,
        default=[],
        metavar="NAME",
        help=f"any of {', '.join(names)}{remark}",
    )


def measure(options: argparse.Namespace) -> dict:
    """Run the chosen cases, saving after each, so that an interrupted run keeps what it has."""
    # pip compiled the peers to bytecode when it installed them; a checkout may have none.
    compileall.compile_dir(Path(gradvalve.__file__).parent, quiet=2)
    measured = results.empty()
    with tempfile.TemporaryDirectory() as scratch:
        rounds = options.rounds or (5 if options.quick else 7)
        choice = Choice(
            workloads={name: WORKLOADS[name] for name in options.workloads or WORKLOADS},
            contenders=tuple(options.contenders),
            pace=Pace(rounds, 0.04 if options.quick else 0.06, Path(scratch)),
            quick=options.quick,
            patient=options.patient,
        )
        for section in options.sections:
            for case, run in SECTIONS[section].cases(choice).items():
                print(f"{section}: {case}", end="", file=sys.stderr, flush=True)
                start = time.perf_counter()
                measured["sections"].setdefault(section, {})[case] = run()
                print(f" ({time.perf_counter() - start:.0f} s)", file=sys.stderr)
                if options.output:
                    merged = results.merged(results.load(options.output), measured)
                    results.save(merged, options.output)
    return measured


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    if options.output and not options.report:
        options.output.mkdir(parents=True, exist_ok=True)
    shown = results.load(options.output) if options.report else measure(options)
    if not shown or not shown["sections"]:
        where = f"in {options.output}" if options.report else "for this choice"
        print(f"benchmarks: there are no results {where}", file=sys.stderr)
        return 2
    print(results.markdown(shown))
    if options.output:
        everything = results.load(options.output)
        results.save(everything, options.output)
        if speed := everything["sections"].get("speed"):
            results.write_whole(options.output / "chart.png", chart(speed))
        print(f"All results so far are in {options.output}", file=sys.stderr)
    return 1 if results.failures(shown) else 0
