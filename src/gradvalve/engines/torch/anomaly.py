"""Finding the first gradient that is not finite, by a hook on each node of the graph."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

from gradvalve.engines.torch import traces
from gradvalve.locations import Location, anomaly, user_location


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.is_open = True
        self._first_node = torch._C._autograd._get_sequence_nr()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The arguments too: an `autograd.Function`, or work before the context, is not seen here.
        self._hook(args)
        result = function(*args, **(kwargs or {}))
        self._hook(result)
        return result

    def _hook(self, tree: Any) -> None:
        tensors = [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
        pending: list[Any] = [tensor.grad_fn for tensor in tensors if not traces.is_wrapped(tensor)]
        while pending:
            node = pending.pop()
            if node is None or node.metadata.get(__name__) is self or not node.next_functions:
                continue
            node.metadata[__name__] = self
            location = user_location() if node._sequence_nr() >= self._first_node else None
            node.register_hook(functools.partial(self._check, node.name(), location))
            pending += [parent for parent, _ in node.next_functions]

    def _check(self, op: str, location: Location | None, gradients: Any, heads: Any) -> None:
        for gradient in gradients if self.is_open else ():
            if gradient is None or traces.is_wrapped(gradient):
                continue
            if gradient.layout is not torch.strided:
                gradient = gradient._values() if gradient.is_sparse else gradient.values()
            if not torch.isfinite(gradient).all():
                raise anomaly(op, location)


@contextmanager
def watch_gradients() -> Iterator[None]:
    """See `Engine.watch_gradients`."""
    watch = _Watch()
    try:
        with traces.changed_state(may_compile=False), watch:
            yield
    finally:
        watch.is_open = False
