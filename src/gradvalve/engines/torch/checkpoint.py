"""Checkpointing whose second forward pass leaves no mark on any module.

PyTorch replays the random generator, but not state: batch norm would count its batch twice, and a
layer that reads a buffer or attribute which it also updates would be differentiated at the wrong
value. So the first pass notes the state of each module that it calls, and the second starts there.
"""

import threading
from collections import OrderedDict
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

_Table: TypeAlias = dict[str, Any]
_Notes: TypeAlias = dict[int, tuple[torch.nn.Module, _Table, _Table]]
"""By identity, each module with the attributes and the buffers that it first held."""

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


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
        state = _noting_state(notes) if is_first_pass else _replaying_state(notes)
        is_first_pass = False
        # Both passes must take one path, wherever the backward pass is called from.
        with (
            traces.changed_state(in_transform=in_transform, may_compile=False),
            _outside_func(),
            state,
        ):
            return traces.call_uncompiled(function, list(tensors))

    outputs: Arrays = torch.utils.checkpoint.checkpoint(run, *arrays, use_reentrant=False)
    return outputs


def _outside_func() -> Any:
    return temporarily_clear_interpreter_stack() if traces.in_func() else nullcontext()


def _copied(buffers: _Table) -> _Table:
    with torch.no_grad():
        return {
            name: buffer if buffer is None or buffer.requires_grad else buffer.clone()
            for name, buffer in buffers.items()
        }


@contextmanager
def _noting_state(notes: _Notes) -> Iterator[None]:
    thread = threading.get_ident()

    def note(called: torch.nn.Module, args: Any) -> None:
        if threading.get_ident() != thread or id(called) in notes:
            return
        # A module may change its submodules before it calls them.
        for module in called.modules():
            if id(module) not in notes:
                hooks = {name: getattr(module, name).copy() for name in _HOOKS}
                notes[id(module)] = module, vars(module) | hooks, _copied(module._buffers)

    with register_module_forward_pre_hook(note):
        yield


@contextmanager
def _replaying_state(notes: _Notes) -> Iterator[None]:
    current = [
        (module, dict(vars(module)), dict(module._buffers.items()))
        for module, _, _ in notes.values()
    ]
    try:
        # Stand-ins share their original's buffers, and the earliest note must win.
        for module, attributes, buffers in reversed(notes.values()):
            _fill(module, attributes | _surviving_hooks(module, attributes), _copied(buffers))
        yield
    finally:
        for state in current:
            _fill(*state)


def _surviving_hooks(module: torch.nn.Module, attributes: _Table) -> _Table:
    """Leave out the hooks that the first pass installed: the second will install its own."""
    return {
        name: OrderedDict(
            (key, hook) for key, hook in getattr(module, name).items() if key in attributes[name]
        )
        for name in _HOOKS
    }


def _fill(module: torch.nn.Module, attributes: _Table, buffers: _Table) -> None:
    own = vars(module)
    for name in own.keys() - attributes.keys():
        del own[name]
    own.update(attributes)
    for name, buffer in buffers.items():
        module._buffers[name] = buffer
