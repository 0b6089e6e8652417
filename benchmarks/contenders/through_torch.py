"""PyTorch's tensors differentiated through gradvalve, to measure what its interface costs."""

from functools import partial

import gradvalve as gv
from benchmarks.contenders import Step, with_gradvalve, with_torch


def muzero(problem, portable=False):
    """PyTorch's own model with gradvalve's valves, or the `portable` model for every engine."""
    own = partial(with_torch.muzero_loss, scale=gv.scale_gradient)
    loss = with_gradvalve.muzero_loss if portable else own
    params = with_torch.tensors(problem.params, trainable=True)
    data = with_torch.tensors(problem.data)
    # Made once, as the native step lists its parameters once.
    collector = gv.GradientCollector(params)

    def call():
        with collector:
            value = collector.backward(loss(params, *data))
        return value, collector.grads

    return Step(call)


def micro_batches(problem):
    accumulated = gv.accumulate(with_torch.classifier_loss, problem.settings["micro_batch"])
    params = with_torch.tensors(problem.params, trainable=True)
    return Step(partial(accumulated, params, *with_torch.tensors(problem.data)))
