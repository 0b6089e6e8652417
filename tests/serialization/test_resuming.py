"""A real process, killed in the middle of a save."""

import subprocess
import sys

import numpy as np

import gradvalve as gv
from gradvalve.tree import flatten
from support import resumable_training
from support.engines import assert_same_bits


def test_a_killed_run_resumes_to_the_same_bits(tmp_path):
    through, killed = tmp_path / "through.safetensors", tmp_path / "killed.safetensors"
    command = [sys.executable, resumable_training.__file__, killed, "6"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"saving\n"
        finally:
            process.kill()

    assert resumable_training.train(killed) == 5
    assert resumable_training.train(through) == 0
    ends = [flatten(gv.load(path))[0] for path in (killed, through)]
    for resumed, expected in zip(*ends, strict=True):
        if isinstance(expected, np.ndarray):
            assert_same_bits(resumed, expected)
        else:
            assert resumed == expected
