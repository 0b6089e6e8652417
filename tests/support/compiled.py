"""Running graphs natively, for the tests of the compiler."""

import numpy as np

from gradvalve.autodiff.op import OPS
from gradvalve.compiler.codegen.target import runnable_targets
from gradvalve.compiler.graph import Computation, Graph
from gradvalve.compiler.program import compile_program
from gradvalve.compiler.replay import replay

RUNNABLE = {target.name: target for target in runnable_targets()}


def run_op(name, *arrays, target=None, **params):
    """One op of the built-in engine, compiled by itself."""
    graph = Graph()
    inputs = [graph.input(array.shape, array.dtype) for array in arrays]
    computation = Computation(graph, inputs, [graph.apply(OPS[name], *inputs, **params)])
    return compile_program(computation, target).run(arrays)[0]


def assert_equals_replay(computation, arguments, target=None, threads=1):
    """Outputs and updated inputs must equal NumPy's exactly. Returns the program."""
    outputs, updates = replay(computation, arguments)
    program = compile_program(computation, target, threads)
    found = program.run(arguments)
    found += [arguments[computation.inputs.index(node)] for node in computation.updates]
    for actual, expected in zip(found, outputs + updates, strict=True):
        np.testing.assert_array_equal(actual, expected, program.describe(), strict=True)
    return program
