"""`jit` on the built-in engine: stage and compile once for each signature, then only run."""

import functools
import threading
import warnings
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, ClassVar, NamedTuple

from gradvalve.autodiff.trace import open_traces
from gradvalve.compiler.binding import Binding, stage
from gradvalve.compiler.graph import Computation
from gradvalve.compiler.signature import signature_of
from gradvalve.tree import Structure, flatten_arrays

MAX_SIGNATURES = 64
"""How many compiled forms one function keeps. The one unused for longest is dropped first."""
_MAX_BINDINGS = 16
_WARN_AFTER = 32


def _compile(computation: Computation) -> Any:
    from gradvalve.compiler.program import compile_program  # LLVM loads on first use.

    return compile_program(computation)


class _Entry(NamedTuple):
    binding: Binding
    program: Any
    fingerprint: Hashable


class CompiledFunction:
    """`function` as native code. Under another trace it runs its Python body, which that traces."""

    epoch: ClassVar[int] = 0
    """Part of every signature, so that raising it makes every function stage again."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.compilations = 0
        self._entries: dict[Hashable, list[_Entry]] = {}
        self._lock = threading.RLock()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if open_traces():
            return self.function(*args, **kwargs)
        leaves, structure = flatten_arrays((args, kwargs))
        binding, program, _ = self._entry(leaves, structure)
        sources = leaves + binding.captured
        if not binding.updated:
            return binding.result(program.run(binding.arrays(sources)), sources)
        with self._lock:  # Steps that assign Variables take turns, so that none is lost.
            for position in binding.updated:
                variable = sources[position]
                if not variable.is_unshared():
                    variable.adopt(variable.buffer.copy())
            return binding.result(program.run(binding.arrays(sources)), sources)

    def describe(self, *args: Any, **kwargs: Any) -> str:
        """The kernels, the memory and any op that runs through NumPy, for these arguments."""
        return str(self._entry(*flatten_arrays((args, kwargs))).program.describe())

    def _entry(self, leaves: list[Any], structure: Structure) -> _Entry:
        key = CompiledFunction.epoch, signature_of(leaves, structure)
        with self._lock:
            entries = self._entries[key] = self._entries.pop(key, [])
            for entry in entries:
                if entry.binding.serves(leaves):
                    return entry
            if len(self._entries) > MAX_SIGNATURES:
                del self._entries[next(iter(self._entries))]
            return self._add(entries, *stage(self.function, leaves, structure))

    def _add(self, entries: list[_Entry], computation: Computation, binding: Binding) -> _Entry:
        fingerprint = computation.fingerprint()
        twins = [entry for entry in entries if entry.fingerprint == fingerprint]
        for twin in twins:
            if twin.binding.absorb(binding):
                return twin
        program = twins[0].program if twins else self._compiled(computation)
        entries.insert(0, _Entry(binding, program, fingerprint))
        del entries[_MAX_BINDINGS:]
        return entries[0]

    def _compiled(self, computation: Computation) -> Any:
        program = _compile(computation)
        self.compilations += 1
        if self.compilations == _WARN_AFTER:
            warnings.warn(
                f"jit has compiled {getattr(self, '__name__', 'a function')} {_WARN_AFTER} times. "
                "Each new shape, and each new int, bool or string, compiles again: pad batches to "
                "a few sizes, and pass counters as floats or arrays.",
                RuntimeWarning,
                stacklevel=5,
            )
        return program
