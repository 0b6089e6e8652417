"""The oldest PyTorch on which the tests pass, and the refusal of older ones."""

import re

from gradvalve.errors import EngineError

OLDEST = (2, 8)


def release(version: str) -> tuple[int, ...]:
    """Return the major and minor numbers of a version such as `"2.9.1+cpu"`."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def require_supported(version: str) -> None:
    """Raise `EngineError` if `version` is older than `OLDEST`."""
    if release(version) < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        raise EngineError(
            f"gradvalve needs PyTorch {oldest} or newer, and found {version}. "
            f"Upgrade it: pip install 'torch>={oldest}'"
        )
