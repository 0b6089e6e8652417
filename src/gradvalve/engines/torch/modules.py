"""A module as the tree of its trainable parameters.

Rebuilding that tree gives a *stand-in*: a shallow copy of every submodule, holding the new tensors
and sharing the original's buffers and hooks. The original is never touched, so it stays a constant
to a function that also closes over it, and other threads may go on using it.
"""

import copy
import functools
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.nn import Module, Parameter

from gradvalve import containers, tree
from gradvalve.engines.torch import traces
from gradvalve.errors import EngineError

_TABLES = ("_parameters", "_buffers", "_modules")
_PLAIN_TYPES = frozenset({bool, int, float, str, bytes, set, type(None)})

# How many containers and closures deep an attribute is searched for parts of the original.
_SEARCH_DEPTH = 6


class ModuleContainer(containers.Container):
    """The layout is the module itself, with the sorted names of its trainable parameters."""

    is_mapping = True

    def open(self, node: Module) -> tuple[Iterable[Any], Hashable]:
        # A stand-in holds plain tensors, which need not show that they are differentiated.
        found = {
            name: tensor
            for name, tensor in node.named_parameters()
            if not isinstance(tensor, Parameter) or tensor.requires_grad
        }
        names = tuple(sorted(found))
        originals = _Originals([found[name] for name in names])
        return originals.tensors, (node, names, originals)

    def rebuild(self, layout: Any, children: list[Any]) -> Module:
        module: Module = layout[0]
        pairs = list(zip(layout[2].tensors, children, strict=True))
        if all(old is new for old, new in pairs):
            return module
        return _stand_in(module, {id(old): new for old, new in pairs})

    def keys(self, layout: Any, count: int) -> Sequence[Hashable]:
        names: tuple[str, ...] = layout[1]
        return names

    def mirror(self, layout: Any) -> tuple[containers.Container, Hashable]:
        return containers.DICT, (layout[1], layout[1])


class _Originals:
    """The tensors that a module held. Comparing layouts must not compare their entries."""

    def __init__(self, tensors: list[Any]) -> None:
        self.tensors = tensors

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Originals)

    def __hash__(self) -> int:
        return 0


def find_batch_norm(parameters: Any) -> str | None:
    """Name a batch norm layer, in any module of a tree, that uses the statistics of its batch."""
    for root in _modules_in(tree.flatten(parameters)[1].node):
        for name, layer in root.named_modules():
            is_batch_norm = isinstance(layer, torch.nn.modules.batchnorm._BatchNorm)
            if is_batch_norm and (layer.training or layer.running_mean is None):
                return f"{type(layer).__name__} {name!r}" if name else type(layer).__name__
    return None


def _modules_in(node: Any) -> Iterator[Module]:
    if node is not None:
        container, layout, children = node
        if isinstance(container, ModuleContainer):
            yield layout[0]
        for child in children:
            yield from _modules_in(child)


def _stand_in(root: Module, replacements: dict[int, Any]) -> Module:
    originals = list(root.modules())
    for module in originals:
        if isinstance(module, torch.jit.ScriptModule):
            raise EngineError(
                "a TorchScript module cannot be called with other parameters than its own. Use "
                "GradientCollector(module).backward(loss), or the module before scripting."
            )
        replacements[id(module)] = object.__new__(type(module))
    in_func = traces.in_func()
    for module in originals:
        attributes = vars(replacements[id(module)])
        attributes.update(vars(module))
        for name, value in vars(module).items():
            kind = type(value)
            if kind in _PLAIN_TYPES or (kind is OrderedDict and not value) or name in _TABLES:
                continue
            if id(value) not in replacements:
                replacements[id(value)] = _redirected_attribute(value, replacements)
            attributes[name] = replacements[id(value)]
        for table in ("_parameters", "_modules"):
            entries = attributes[table] = attributes[table].copy()
            for name, entry in entries.items():
                entries[name] = replacements.get(id(entry), entry)
        if in_func:
            attributes["_buffers"] = {
                name: None if buffer is None else traces.made_writable(buffer)
                for name, buffer in module._buffers.items()
            }
    stand_in: Module = replacements[id(root)]
    return stand_in


def _redirected_attribute(value: Any, replacements: dict[int, Any]) -> Any:
    """Like `_redirected`, but also looks into a helper object that the module itself holds.

    Objects further away are left alone: a hook's owner, say, must receive what the hook records.
    """
    fields = getattr(value, "__dict__", None)
    if not fields or _parts(value) or isinstance(value, type | ModuleType | torch.Tensor):
        return _redirected(value, replacements, _SEARCH_DEPTH)
    new_fields = _redirected(fields, replacements, _SEARCH_DEPTH)
    if new_fields is fields:
        return value
    helper = copy.copy(value)
    vars(helper).update(new_fields)
    return helper


def _redirected(value: Any, replacements: dict[int, Any], depth: int) -> Any:
    """Return `value`, or a copy that refers to the stand-in wherever it refers to the original.

    A list of layers, a bound method or a lambda that closes over `self` would otherwise compute
    with the original's parameters, and their share of the gradient would be lost.
    """
    if id(value) in replacements:
        return replacements[id(value)]
    parts = _parts(value) if depth else ()
    if _PLAIN_TYPES.issuperset(map(type, parts)):
        return value
    new_parts = [_redirected(part, replacements, depth - 1) for part in parts]
    if all(new is old for new, old in zip(new_parts, parts, strict=True)):
        return value
    return _with_parts(value, new_parts)


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, FunctionType):
        return value.__defaults__, value.__kwdefaults__, *map(_contents, value.__closure__ or ())
    return ()


def _with_parts(value: Any, parts: list[Any]) -> Any:
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))(parts)
    if isinstance(value, dict):
        entries = copy.copy(value)
        entries.update(zip(value, parts, strict=True))
        return entries
    if isinstance(value, MethodType):
        return MethodType(*parts)
    if isinstance(value, functools.partial):
        return functools.partial(parts[0], *parts[1], **parts[2])
    cells = tuple(
        cell if _contents(cell) is part else CellType(part)
        for cell, part in zip(value.__closure__ or (), parts[2:], strict=True)
    )
    function = FunctionType(value.__code__, value.__globals__, value.__name__, parts[0], cells)
    function.__kwdefaults__ = parts[1]
    return function


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
