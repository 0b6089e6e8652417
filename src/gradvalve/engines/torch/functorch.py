"""Forward mode and batching on `torch.func`, and reverse mode while either of them is open."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradvalve.engines.protocol import Arrays, FlatFunction, FunctionWithAux
from gradvalve.engines.torch import graph, sparse, traces
from gradvalve.errors import NotDifferentiableError


def jvp(
    function: FunctionWithAux, primals: Arrays, tangents: Arrays
) -> tuple[Arrays, Arrays, Arrays]:
    """Return the outputs, the aux arrays and the outputs' tangents."""
    with _transform("forward mode", primals):
        # A dual tensor cannot be one whose entries share memory, such as a broadcast.
        duals = tuple(traces.recordable(primal).contiguous() for primal in primals)
        directions = tuple(traces.recordable(tangent) for tangent in tangents)
        results: Any = torch.func.jvp(_padded(function), duals, directions, has_aux=True)
    outputs, found, aux = results[0][:-1], results[1][:-1], results[2]
    pairs = zip(found, outputs, strict=True)
    return outputs, aux, [materialized(tangent).to(output.dtype) for tangent, output in pairs]


def vjp(
    function: FunctionWithAux, primals: Arrays, once: bool
) -> tuple[Arrays, Arrays, FlatFunction]:
    """Return the outputs, the aux arrays and the pullback."""
    with _transform("a gradient under vmap or forward mode", primals), _without_saving_hooks():
        results: Any = torch.func.vjp(_padded(function), *primals, has_aux=True)
    outputs, pull, aux = results

    def pullback(heads: Arrays) -> Arrays:
        filled = [
            torch.zeros_like(output) if head is None else head
            for head, output in zip([*heads, None], outputs, strict=True)
        ]
        with traces.outside_autocast(primals):
            gradients = traces.call_uncompiled(pull, filled, not once or torch.is_grad_enabled())
        return [materialized(gradient) for gradient in gradients]

    return outputs[:-1], aux, pullback


def vmap(function: FlatFunction, arrays: Arrays) -> Arrays:
    """Map `function` over the first axis of `arrays`."""
    with _transform("vmap", arrays):
        return list(torch.func.vmap(function)([traces.recordable(array) for array in arrays]))


def materialized(derivative: Tensor) -> Tensor:
    """Give memory to PyTorch's symbolic zero, which can be neither written nor exported."""
    return derivative.clone() if derivative._is_zerotensor() else derivative


def _padded(function: FunctionWithAux) -> Any:
    """Adapt `function` to `torch.func`, with one more output, since that refuses to have none."""

    def padded(*arrays: Tensor) -> tuple[Arrays, Arrays]:
        outputs, aux = function(list(arrays))
        return [*outputs, torch.zeros(())], aux

    return padded


@contextmanager
def _transform(name: str, arrays: Arrays) -> Iterator[None]:
    graph.refuse_lazy_parameters(arrays)
    if any(sparse.is_sparse(array) for array in arrays):
        raise NotDifferentiableError(
            f"{name} is not available for PyTorch's sparse tensors. Pass the tensor's values, or "
            "its .to_dense()."
        )
    with (
        traces.outside_inference_mode(),
        traces.changed_state(in_transform=True, may_compile=False),
    ):
        yield


@contextmanager
def _without_saving_hooks() -> Iterator[None]:
    """Step out of any checkpoint, within which `torch.func.vjp` refuses to run."""
    autograd: Any = torch._C._autograd
    removed = []
    while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:
        removed.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(removed):
            autograd._push_saved_tensors_default_hooks(*hooks)
