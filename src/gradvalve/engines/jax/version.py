"""Refuses a JAX older than any that the tests have passed on."""

import jax

from gradvalve.errors import EngineError

OLDEST_JAX = (0, 7, 2)


def require_supported_jax() -> None:
    if tuple(jax.__version_info__[:3]) < OLDEST_JAX:
        oldest = ".".join(map(str, OLDEST_JAX))
        raise EngineError(
            f"gradvalve needs JAX {oldest} or later, and found {jax.__version__}. "
            f"Upgrade it: pip install 'jax>={oldest}'"
        )
