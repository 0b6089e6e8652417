"""What importing each library adds to `import numpy`, in a new process."""

import subprocess
import sys
from functools import partial

from benchmarks.race import environment, seconds
from benchmarks.report import Table, Target, milliseconds

TITLE = "Import time"
SCRIPT = """
import time, numpy
start = time.perf_counter()
import {library}
print(time.perf_counter() - start)
"""


def measure(library, pace):
    command = [sys.executable, "-c", SCRIPT.format(library=library)]
    rounds = []
    # One run more than is counted, as the first may have to read from the disk.
    for _ in range(1 + pace.rounds):
        run = subprocess.run(command, capture_output=True, text=True, env=environment(pace.scratch))
        if run.returncode:
            return {"import": {"failure": run.stderr.strip().rpartition("\n")[-1]}}
        rounds.append(float(run.stdout))
    return {"import": {"rounds": rounds[1:]}}


def cases(choice):
    peers = () if choice.quick else ("autograd", "jax", "torch")
    briefly = choice.pace._replace(rounds=1)
    ours = {"gradvalve": partial(measure, "gradvalve", choice.pace)}
    return ours | {library: partial(measure, library, briefly) for library in peers}


def tables(measured):
    rows = [[name, milliseconds(figures, "import")] for name, figures in measured.items()]
    return [Table("Milliseconds, with NumPy already imported.", ["Library", "Import"], rows)]


def targets(measured):
    if "gradvalve" in measured:
        time = seconds(measured["gradvalve"], "import")
        claim = "`import gradvalve`: milliseconds added to `import numpy`"
        yield Target(claim, time and time * 1e3, "under", 100)
