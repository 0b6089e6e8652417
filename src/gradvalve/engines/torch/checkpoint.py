"""Checkpointing whose second forward pass leaves no mark on any module.

PyTorch replays the random generator, but not buffers: batch norm would count its batch twice, and
a layer that reads a buffer which it also updates would be differentiated at the wrong value. So
the first pass notes the buffers of each module that it calls, and the second runs on copies.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeAlias

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.nn.modules.module import register_module_forward_pre_hook

from gradvalve.engines.protocol import Arrays, FlatFunction
from gradvalve.engines.torch import traces

_Buffers: TypeAlias = dict[str, Tensor | None]
_Notes: TypeAlias = dict[int, tuple[_Buffers, _Buffers]]
"""By identity, each module's own table of buffers, and a copy of what it first held."""


def checkpoint(function: FlatFunction, arrays: Arrays) -> Arrays:
    """Return `function(arrays)`, keeping only `arrays` for the backward pass."""
    if traces.in_func() or traces.in_forward_mode() or not torch.is_grad_enabled():
        # `torch.func` cannot recompute. The derivatives are the same without.
        return function(arrays)
    notes: _Notes = {}
    in_transform = traces.STATE.in_transform
    is_first_pass = True

    def run(*tensors: Tensor) -> Arrays:
        nonlocal is_first_pass
        buffers = _noting_buffers(notes) if is_first_pass else _replaying_buffers(notes)
        is_first_pass = False
        # Both passes must take one path, wherever the backward pass is called from.
        with (
            traces.changed_state(in_transform=in_transform, may_compile=False),
            _outside_func(),
            buffers,
        ):
            return traces.call_uncompiled(function, list(tensors))

    outputs: Arrays = torch.utils.checkpoint.checkpoint(run, *arrays, use_reentrant=False)
    return outputs


def _outside_func() -> Any:
    return temporarily_clear_interpreter_stack() if traces.in_func() else nullcontext()


def _copied(buffers: _Buffers) -> _Buffers:
    with torch.no_grad():
        return {
            name: buffer if buffer is None or buffer.requires_grad else buffer.clone()
            for name, buffer in buffers.items()
        }


@contextmanager
def _noting_buffers(notes: _Notes) -> Iterator[None]:
    thread = threading.get_ident()

    def note(module: torch.nn.Module, args: Any) -> None:
        buffers = module._buffers
        if threading.get_ident() == thread and id(buffers) not in notes and len(buffers):
            notes[id(buffers)] = buffers, _copied(buffers)

    with register_module_forward_pre_hook(note):
        yield


@contextmanager
def _replaying_buffers(notes: _Notes) -> Iterator[None]:
    current = [(buffers, dict(buffers.items())) for buffers, _ in notes.values()]
    try:
        for buffers, first in notes.values():
            _fill(buffers, _copied(first))
        yield
    finally:
        for buffers, held in current:
            _fill(buffers, held)


def _fill(buffers: _Buffers, values: _Buffers) -> None:
    for name, value in values.items():
        buffers[name] = value
