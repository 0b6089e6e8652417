"""Which types are containers of a tree, and how each is taken apart and put together.

Mappings, lists, tuples, named tuples and dataclasses are known here. The engines add their own
through a hook that is asked once for each type not seen before. Everything else is a leaf.
"""

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from enum import Enum
from types import FunctionType
from typing import Any

import numpy as np

from gradvalve.errors import StructureError
from gradvalve.memo import memoized

_SETTINGS = (int, str, range, type, Enum, np.integer, np.bool_, np.dtype, np.ufunc)


class Container:
    """The rule for one type of container. Its `layout` is all of a node but the children."""

    kind: type
    """The type that the rule serves."""

    has_attributes = False
    """Whether the keys are attribute names, which paths show as `.name`."""

    is_mapping = False
    """Whether iterating over a node gives its keys."""

    is_array = False
    """Whether a node stands for one array, and so is a leaf to all but `flatten_arrays`."""

    def __init__(self, kind: type) -> None:
        self.kind = kind

    def open(self, node: Any) -> tuple[Iterable[Any], Hashable]:
        """Return the children of `node`, and its layout."""
        raise NotImplementedError

    def rebuild(self, layout: Any, children: list[Any]) -> Any:
        """Return a node of this layout. The children may be anything, so do not check them."""
        raise NotImplementedError

    def leaf_builder(self, layout: Any, child: Any) -> Callable[[list[Any]], Any] | None:
        """Return, if there is one, a quick way to rebuild a wrapper many times over.

        It takes a new list of the leaves of the one child, whose `Structure` is `child`.
        """
        return None

    def keys(self, layout: Any, count: int) -> Sequence[Hashable]:
        """Return the key of each of the `count` children."""
        return range(count)

    def mirror(self, layout: Any) -> "tuple[Container, Hashable] | None":
        """Return the rule and layout of the container that holds this one's gradients.

        A module gives `(DICT, (names, names))`, its names sorted. A mere wrapper around its one
        child gives `None`.
        """
        return self, layout

    def agree(self, layout: Any, other: Any) -> bool:
        """Return whether two nodes with the same keys correspond, child for child."""
        return bool(layout == other)

    def __reduce__(self) -> tuple[Any, ...]:
        # Rules are compared by identity, so a copied or unpickled structure must find the same one.
        return _rule_for, (self.kind,)


class _Sequence(Container):
    def open(self, node: Any) -> tuple[Iterable[Any], Hashable]:
        return node, None

    def rebuild(self, layout: Any, children: list[Any]) -> Any:
        return self.kind(children)


class _NamedTuple(_Sequence):
    has_attributes = True

    def rebuild(self, layout: Any, children: list[Any]) -> Any:
        return self.kind._make(children)  # type: ignore[attr-defined]

    def keys(self, layout: Any, count: int) -> Sequence[Hashable]:
        return self.kind._fields  # type: ignore[attr-defined, no-any-return]


class _Dict(Container):
    """Children go by sorted key, but a rebuilt dict iterates as the original did."""

    is_mapping = True

    def open(self, node: Any) -> tuple[Iterable[Any], Hashable]:
        inserted = tuple(node)
        ordered = _sort_keys(inserted)
        return [node[key] for key in ordered], (ordered, inserted)

    def rebuild(self, layout: Any, children: list[Any]) -> Any:
        node = dict(zip(layout[0], children))  # noqa: B905 (the lengths agree, and this is hot)
        if layout[0] == layout[1]:
            return node
        return {key: node[key] for key in layout[1]}

    def keys(self, layout: Any, count: int) -> Sequence[Hashable]:
        return layout[0]  # type: ignore[no-any-return]

    def agree(self, layout: Any, other: Any) -> bool:
        return True


class _DefaultDict(_Dict):
    def open(self, node: Any) -> tuple[Iterable[Any], Hashable]:
        inserted = tuple(node)
        ordered = _sort_keys(inserted)
        return [node[key] for key in ordered], (ordered, inserted, node.default_factory)

    def rebuild(self, layout: Any, children: list[Any]) -> Any:
        return self.kind(layout[2], super().rebuild(layout, children))


class _Mapping(_Dict):
    def rebuild(self, layout: Any, children: list[Any]) -> Any:
        entries = super().rebuild(layout, children)
        try:
            node = self.kind(entries)
        except TypeError:
            node = None
        if node is None or set(node) != set(entries):
            raise StructureError(
                f"cannot rebuild a {self.kind.__name__}: a mapping in a tree must accept a dict "
                "of its entries as its one argument. Pass dict(mapping) in its place."
            )
        return node


class _OrderedMapping(_Mapping):
    def open(self, node: Any) -> tuple[Iterable[Any], Hashable]:
        keys = tuple(node)
        return [node[key] for key in keys], (keys, keys)


class _Dataclass(Container):
    """Rebuilt without `__init__`, whose checks and conversions do not hold for gradients."""

    has_attributes = True

    def __init__(self, kind: type) -> None:
        super().__init__(kind)
        self.names = tuple(field.name for field in dataclasses.fields(kind))

    def open(self, node: Any) -> tuple[Iterable[Any], Hashable]:
        # Settings that `__post_init__` worked out survive. A derived float or array does not: as
        # a constant it would silently drop its share of the gradient.
        extras = []
        for name, value in getattr(node, "__dict__", {}).items():
            if name in self.names:
                continue
            if _is_setting(value):
                extras.append((name, value))
            elif hasattr(self.kind, name) and not hasattr(getattr(self.kind, name), "__get__"):
                raise StructureError(
                    f"{self.kind.__name__}.{name} is set on the instance but is not a field, so a "
                    "rebuilt tree would have the class's value instead. Annotate it, as a field."
                )
        return [getattr(node, name) for name in self.names], tuple(extras)

    def rebuild(self, layout: Any, children: list[Any]) -> Any:
        node: Any = object.__new__(self.kind)
        for name, value in (*zip(self.names, children, strict=True), *layout):
            object.__setattr__(node, name, value)
        return node

    def keys(self, layout: Any, count: int) -> Sequence[Hashable]:
        return self.names

    def agree(self, layout: Any, other: Any) -> bool:
        return True


def _is_setting(value: Any) -> bool:
    """Whether `value` is hashable, and cannot have been computed from a parameter."""
    if type(value) is tuple:
        return all(map(_is_setting, value))
    if isinstance(value, FunctionType):
        return value.__closure__ is None and _is_setting(value.__defaults__)
    return value is None or isinstance(value, _SETTINGS)


def _sort_keys(keys: tuple[Any, ...]) -> tuple[Any, ...]:
    try:
        return tuple(sorted(keys))
    except TypeError:
        return tuple(sorted(keys, key=lambda key: (type(key).__qualname__, repr(key))))


DICT = _Dict(dict)
LIST = _Sequence(list)
TUPLE = _Sequence(tuple)

REGISTERED: list[Container] = []
"""The rules for gradvalve's own containers, for an engine to teach to its framework."""

_HOOKS: list[Callable[[type], Container | None]] = []
_KNOWN: dict[type, Container | None] = {
    dict: DICT,
    list: LIST,
    tuple: TUPLE,
    OrderedDict: _OrderedMapping(OrderedDict),
    defaultdict: _DefaultDict(defaultdict),
    **dict.fromkeys((np.ndarray, float, int, bool, str, type(None))),
}


def register(container: Container) -> None:
    """Make one of gradvalve's own types a container."""
    _KNOWN[container.kind] = container
    REGISTERED.append(container)


def add_hook(hook: Callable[[type], Container | None]) -> None:
    """Ask `hook` about each new type. Its rule wins over those for mappings and dataclasses."""
    _HOOKS.append(hook)


def _rule_for(kind: type) -> Container | None:
    return container_of(kind)


def _classify(kind: type) -> Container | None:
    if issubclass(kind, tuple) and hasattr(kind, "_fields") and hasattr(kind, "_make"):
        return _NamedTuple(kind)
    for hook in _HOOKS:
        container = hook(kind)
        if container is not None:
            return container
    if issubclass(kind, tuple | list):
        return _Sequence(kind)
    if issubclass(kind, defaultdict):
        return _DefaultDict(kind)
    if issubclass(kind, OrderedDict):
        return _OrderedMapping(kind)
    # SciPy's dictionary-of-keys matrix is a dict, but one array all the same.
    if issubclass(kind, Mapping) and not hasattr(kind, "tocsr"):
        return _Mapping(kind)
    if dataclasses.is_dataclass(kind):
        return _Dataclass(kind)
    return None


container_of = memoized(_classify, _KNOWN)
"""Returns the rule for a type, or `None` if its values are leaves."""
