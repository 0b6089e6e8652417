"""The oldest PyTorch on which the tests pass, and the refusal of older ones."""

import re

from gradvalve.errors import EngineError

OLDEST = (2, 8)


def require_supported(version: str) -> None:
    """Raise `EngineError` if `version`, such as `"2.9.1+cpu"`, is older than `OLDEST`."""
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if release < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        raise EngineError(
            f"gradvalve needs PyTorch {oldest} or newer, and found {version}. "
            f"Upgrade it: pip install 'torch>={oldest}'"
        )
