"""Questions about the graph that PyTorch has recorded behind some tensors."""

from collections.abc import Iterable
from typing import Any

from gradvalve.engines.protocol import Arrays
from gradvalve.errors import TraceError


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
