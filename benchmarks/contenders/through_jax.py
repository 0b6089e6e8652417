"""JAX's arrays differentiated through gradvalve, to measure what its interface costs."""

from functools import partial

import jax

import gradvalve as gv
from benchmarks.contenders import with_gradvalve, with_jax


def muzero(problem, portable=False):
    """JAX's own model with gradvalve's valves, or the `portable` model for every engine."""
    own = partial(with_jax.muzero_loss, scale=gv.scale_gradient)
    loss = with_gradvalve.muzero_loss if portable else own
    return with_jax.waiting_step(jax.jit(gv.value_and_grad(loss)), problem.params, *problem.data)
