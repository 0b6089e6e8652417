"""`jax.jit` over gradvalve's trees, whose leaves need not all be arrays.

Arrays are inputs. So is a Python float, unless it shares an argument with an array: there it is a
setting of a model, such as a dropout rate, and as an input it would get a gradient and be trained.
Every other leaf is a constant, and a new value of it compiles again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from gradvalve.engines import engine_of_type
from gradvalve.engines.jax.anomaly import IS_WATCHING
from gradvalve.errors import StructureError
from gradvalve.tree import Structure, flatten_arrays
from gradvalve.typing import Array, Tree

# The structure of a tree, and for each leaf `None` if it is an input or else its type and value.
# The type keeps 1, 1.0 and True apart.
_Skeleton = tuple[Structure, tuple[tuple[type, Any] | None, ...]]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Result:
    """Carries what is not an array out of `jax.jit`, which keeps it with the compiled code."""

    skeleton: _Skeleton


class Compiled:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.compilations = 0
        self._function = function

        def traced(
            skeletons: Sequence[_Skeleton], names: Sequence[str], *inputs: Array
        ) -> tuple[list[Array], _Result]:
            self.compilations += 1
            remaining = iter(inputs)
            args = [_join(skeleton, remaining) for skeleton in skeletons]
            first_named = len(args) - len(names)
            named = dict(zip(names, args[first_named:], strict=True))
            outputs: list[Array] = []
            skeleton = _split(function(*args[:first_named], **named), outputs, floats=False)
            return outputs, _Result(skeleton)

        traced.__name__ = getattr(function, "__name__", traced.__name__)
        self._jitted = jax.jit(traced, static_argnums=(0, 1))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if IS_WATCHING.get():
            return self._function(*args, **kwargs)
        operands = _operands(args, kwargs)
        try:
            outputs, result = self._jitted(*operands)
        except (TypeError, ValueError):
            _require_hashable(operands[0])
            raise
        return _join(result.skeleton, iter(outputs))

    def describe(self, *args: Any, **kwargs: Any) -> str:
        """The program as XLA has optimised it for these arguments."""
        return str(self._jitted.lower(*_operands(args, kwargs)).compile().as_text())


def _operands(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    inputs: list[Array] = []
    names = tuple(sorted(kwargs))
    trees = (*args, *[kwargs[name] for name in names])
    return tuple([_split(tree, inputs, floats=True) for tree in trees]), names, *inputs


def _split(tree: Tree, arrays: list[Array], *, floats: bool) -> _Skeleton:
    """Appends the arrays of `tree` to `arrays`; with `floats`, its floats if it has no array."""
    leaves, structure = flatten_arrays(tree)
    if None not in map(engine_of_type, set(map(type, leaves))):
        arrays += leaves
        return structure, (None,) * len(leaves)
    moving = [engine_of_type(type(leaf)) is not None for leaf in leaves]
    if floats and not any(moving):
        moving = [isinstance(leaf, float) for leaf in leaves]
    pairs = list(zip(leaves, moving, strict=True))
    arrays += [leaf for leaf, moves in pairs if moves]
    return structure, tuple([None if moves else (type(leaf), leaf) for leaf, moves in pairs])


def _join(skeleton: _Skeleton, arrays: Any) -> Tree:
    structure, slots = skeleton
    return structure.unflatten([next(arrays) if slot is None else slot[1] for slot in slots])


def _require_hashable(skeletons: Sequence[_Skeleton]) -> None:
    for argument, (structure, slots) in enumerate(skeletons):
        for position, slot in enumerate(slots):
            try:
                hash(slot)
            except TypeError:
                raise StructureError(
                    f"jit: argument {argument} holds, at {structure.locate(position)}, a value "
                    "that is neither an array nor hashable, so it can be neither an input nor a "
                    "constant. Make it a tree of arrays, or close over it."
                ) from None
