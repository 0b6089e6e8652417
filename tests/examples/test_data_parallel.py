"""The data-parallel example, under a real `mpiexec`."""

import json
from pathlib import Path

from support import ranks

SCRIPT = Path(__file__).parents[2] / "examples" / "data_parallel.py"


def test_two_ranks_learn_the_digits_from_the_gradient_of_the_whole_batch(tmp_path):
    picture = tmp_path / "loss.png"
    results = json.loads(ranks.launch(2, SCRIPT, "--short", "--json", "--picture", picture))
    assert (results["ranks"], results["ranks_agree"]) == (2, True)
    assert results["weighted_error"] < 1e-5
    assert results["unweighted_error"] > 0.1
    assert results["accuracy"] > 0.85
    assert picture.stat().st_size > 0
