"""The coverage page says what the code does."""

import re

import numpy as np

from tools import coverage_page

ROW = re.compile(
    r"^\| `([\w.]+)` \| (native|native in part|through NumPy|eager only) \|", re.MULTILINE
)


def test_the_page_is_current():
    written, current = coverage_page.PAGE.read_text(encoding="utf-8"), coverage_page.page()
    advice = "Run python tools/coverage_page.py"
    statuses, listed = dict(ROW.findall(current)), dict(ROW.findall(written))
    assert [statuses[name] for name in ("np.exp", "np.cbrt", "np.nonzero")] == [
        "native",
        "through NumPy",
        "eager only",
    ]
    if f"NumPy {np.__version__.rsplit('.', 1)[0]} " in written:
        assert written == current, advice
    # Another release of NumPy has other functions and keywords, but those in both must agree.
    assert not {name for name in statuses.keys() & listed if statuses[name] != listed[name]}, advice
