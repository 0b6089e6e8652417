"""The valves on the built-in engine. Each returns a copy, as far as any write can tell."""

from collections.abc import Callable
from typing import Any

from gradvalve.autodiff.batch import opaque_rule
from gradvalve.autodiff.custom import Custom, CustomRule
from gradvalve.autodiff.dtypes import summing_dtype
from gradvalve.autodiff.numpy_api.operands import converted, operand
from gradvalve.autodiff.ops import valves
from gradvalve.autodiff.tensor import as_number, is_number, private, released
from gradvalve.engines.protocol import Arrays, FlatFunction
from gradvalve.typing import Array


def _like(given: Any, out: Array) -> Array:
    return as_number(out) if is_number(given) else released(out)


def _on_values(x: Any, valve: Callable[[Array], Array]) -> Array:
    if type(x).__module__.startswith("scipy.sparse"):
        return x.copy()
    return _like(x, valve(operand(x)))


def stop_gradient(x: Any) -> Array:
    return _on_values(x, valves.stop_gradient)


def scale_gradient(x: Any, scale: Any) -> Array:
    def valve(values: Array) -> Array:
        factor = valves.stop_gradient(converted(scale, summing_dtype(values.dtype)))
        return valves.scale_gradient(values, factor)

    return _on_values(x, valve)


def straight_through(value: Any, surrogate: Any) -> Array:
    def valve(values: Array) -> Array:
        # The result shares memory with `values`, which may be an array that the user still holds.
        return valves.straight_through(private(values), converted(surrogate, values.dtype))

    return _on_values(value, valve)


def _for_user_code(arrays: Arrays) -> Arrays:
    """Copies, since a user's function may write to its arguments, which other rules share."""
    return [private(array) for array in arrays]


def _from_user_code(results: Arrays) -> Arrays:
    """Copies, since a user's function may return a buffer that it uses again."""
    return [None if result is None else private(operand(result)) for result in results]


def _guarded(rule: CustomRule, name: str) -> CustomRule:
    def guarded(seeds: Arrays, outs: Arrays, args: Arrays) -> Arrays:
        return _from_user_code(rule(*map(_for_user_code, (seeds, outs, args))))

    return opaque_rule(guarded, f"The rule of {name}")


def hook_gradient(arrays: Arrays, hook: FlatFunction, name: str) -> Arrays:
    rule = _guarded(lambda heads, outs, args: hook(heads), name)
    identity = Custom(name, _for_user_code, rule, keeps_values=False)
    is_dense = [not type(array).__module__.startswith("scipy.sparse") for array in arrays]
    operands = [operand(x) if dense else x.data for x, dense in zip(arrays, is_dense, strict=True)]
    return [
        _like(x, out) if dense else x.copy()
        for x, out, dense in zip(arrays, identity(operands), is_dense, strict=True)
    ]


def custom_gradient(
    function: FlatFunction, arrays: Arrays, vjp: CustomRule, jvp: CustomRule | None, name: str
) -> Arrays:
    custom = Custom(
        name,
        lambda args: _from_user_code(function(_for_user_code(args))),
        _guarded(vjp, name),
        jvp and _guarded(jvp, name),
    )
    return custom([operand(array) for array in arrays])
