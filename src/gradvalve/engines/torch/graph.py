"""Questions about the graph that PyTorch has recorded behind some tensors."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch

from gradvalve.engines.protocol import Arrays
from gradvalve.errors import EngineError, TraceError
from gradvalve.locations import user_location

_WARNED: dict[Any, Any] = {}


def reaches_other_leaves(tensors: Arrays, aliases: Arrays) -> bool:
    """Whether `tensors` depend on anything that wants a gradient, other than through `aliases`."""
    if any(tensor.requires_grad and tensor.is_leaf for tensor in tensors):
        return True
    return _walk(tensors, [alias.grad_fn for alias in aliases])[1]


def refuse_hidden_parameters(tensors: Arrays) -> None:
    """Raise at a reentrant checkpoint, whose parameters are not in the graph and so look unused."""
    if any(type(node).__name__ == "CheckpointFunctionBackward" for node in _walk(tensors)[0]):
        raise TraceError(
            "gradients cannot be collected through torch.utils.checkpoint with "
            "use_reentrant=True, which only writes .grad. Pass use_reentrant=False, or use "
            "gv.checkpoint."
        )


def refuse_lazy_parameters(primals: Arrays) -> None:
    """Raise at a parameter that has no shape yet, so that nothing can stand in for it."""
    if torch.nn.UninitializedParameter in map(type, primals):
        raise EngineError(
            "a lazy module cannot be transformed before its parameters have shapes. Call it once "
            "on a batch first, or use a GradientCollector."
        )


def warn_of_bypassed_parameters(
    outputs: Arrays, primals: Arrays, inputs: Arrays, gradients: Arrays
) -> None:
    """Warn if a parameter gets no gradient though the outputs were computed from it.

    `inputs` stood in for `primals`. Those of earlier calls share the parameter's memory too.
    """
    unreached = [
        primal
        for primal, gradient in zip(primals, gradients, strict=True)
        if gradient is None and type(primal) is torch.nn.Parameter and _address(primal)
    ]
    if not unreached:
        return
    nodes = _walk(outputs, [each.grad_fn for each in inputs])[0]
    own = set(map(id, inputs))
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    used = {(_address(leaf), leaf.shape) for leaf in leaves if id(leaf) not in own}
    shapes = [tuple(each.shape) for each in unreached if (_address(each), each.shape) in used]
    if shapes:
        location = user_location()
        warnings.warn_explicit(
            f"the gradient of {len(shapes)} parameter(s), the first of shape {shapes[0]}, is zero: "
            "the function reached them only past its argument (by a global, a closure, a hook's "
            "owner or a cached tensor), and there they are constants. Compute from the argument, "
            "or use a GradientCollector. If it is meant, put that use under torch.no_grad().",
            UserWarning,
            *((__file__, 0) if location is None else location[:2]),
            registry=_WARNED,
        )


def _address(tensor: torch.Tensor) -> int:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return tensor.data_ptr() if is_plain and tensor.layout is torch.strided else 0


def _walk(tensors: Arrays, stops: Iterable[Any] = ()) -> tuple[list[Any], bool]:
    """Return the nodes between `tensors` and `stops`, and whether a leaf's is among them."""
    seen = {None, *stops}
    nodes = list({tensor.grad_fn for tensor in tensors} - seen)
    has_leaf = False
    for node in nodes:
        edges = node.next_functions
        has_leaf = has_leaf or not edges
        for parent, _ in edges:
            if parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return nodes, has_leaf
