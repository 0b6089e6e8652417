"""PyTorch's fused kernels, wherever their derivatives are right.

Layer norm is not among them: PyTorch's own treats its saved mean and variance as constants from
the third derivative on.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradvalve.engines.functional import Functional
from gradvalve.engines.torch import ENGINE, traces

# Past this, `softplus(x)` and `x` are the same float64. PyTorch's default of 20 is off by 2e-9.
_SOFTPLUS_IS_LINEAR = 40.0


class _TorchFunctional(Functional):
    def detached(self, x: Tensor) -> Tensor:
        return x.detach()

    def index_dtype(self) -> Any:
        return torch.int64

    def relu(self, x: Tensor) -> Tensor:
        return torch.relu(x)

    def sigmoid(self, x: Tensor) -> Tensor:
        return torch.sigmoid(x)

    def softplus(self, x: Tensor) -> Tensor:
        return functional.softplus(x, threshold=_SOFTPLUS_IS_LINEAR)

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x)

    def softmax(self, x: Tensor, axis: int) -> Tensor:
        return torch.softmax(x, axis)

    def log_softmax(self, x: Tensor, axis: int) -> Tensor:
        return torch.log_softmax(x, axis)

    def expectation(
        self, shares: Tensor, logarithms: Tensor, axis: int | None, scale: float
    ) -> Any:
        # On a CPU it is cheaper to look for the rare NaN afterwards than to guard against it.
        if _is_eager_on_cpu(logarithms):
            total = (shares * logarithms).sum(axis)
            if not math.isnan((total if axis is None else total.detach().sum()).item()):
                return total * scale
        return super().expectation(shares, logarithms, axis, scale)

    def pick(self, x: Tensor, labels: Tensor, axis: int) -> Tensor:
        return x.gather(axis, labels.unsqueeze(axis)).squeeze(axis)

    def label_loss(
        self, logarithms: Tensor, labels: Tensor, axis: int, ignore_index: int, reduction: str
    ) -> Tensor | None:
        # On a GPU a bad label trips an assertion, after which the process cannot use the device.
        if axis != 1 or not _is_eager_on_cpu(logarithms):
            return None
        try:
            return functional.nll_loss(
                logarithms, labels, ignore_index=ignore_index, reduction=reduction
            )
        except IndexError:
            return None

    def look_up(self, table: Tensor, ids: Tensor, *, sparse: bool) -> Tensor:
        # `torch.func` knows no sparse tensors.
        return functional.embedding(ids, table, sparse=sparse and not traces.in_func())

    def set_rows(self, dense: Tensor, indices: Tensor, values: Tensor) -> Tensor:
        # `index_put` would give a repeated row's gradient to each of its copies.
        indices = indices.to(torch.int64)
        positions = torch.arange(len(indices), device=indices.device)
        is_first = self.engine.first_occurrence(indices) == positions
        once = torch.where(is_first.reshape(-1, *(1,) * (values.ndim - 1)), values, 0)
        return dense.index_fill(0, indices, 0).index_add(0, indices, once)


def _is_eager_on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and not torch.compiler.is_dynamo_compiling() and not traces.in_func()


FUNCTIONAL = _TorchFunctional(ENGINE)
