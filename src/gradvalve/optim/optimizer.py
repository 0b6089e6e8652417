"""What every optimizer shares: a pure `update`, and a `step` that keeps the state itself.

Both work out every new value before they store any, so one that raises has changed nothing. The
state is made in the constructor, in the engine's cells, which is what lets a whole step compile.
"""

from collections.abc import Mapping
from typing import Any

from gradvalve.engines import engine_of_leaf
from gradvalve.engines.functional import functional_named
from gradvalve.engines.protocol import Arrays, Cell
from gradvalve.errors import EngineError, StructureError, TraceError
from gradvalve.optim.parameters import Parameters
from gradvalve.optim.rate import LearningRate, Rate
from gradvalve.optim.rule import Change, Descent, Rule
from gradvalve.tree import flatten_like
from gradvalve.typing import Array, Tree


class Optimizer:
    """The base of `SGD`, `Adam` and `AdamW`.

    Only `lr`, `params` and `state` can be assigned. Anything else would not reach a compiled step.
    """

    __slots__ = (
        "__weakref__",
        "_cells",
        "_count",
        "_kernels",
        "_lazy",
        "_parameters",
        "_rate",
        "_rule",
    )

    def __init__(self, params: Tree, lr: LearningRate, rule: Rule, *, lazy: bool) -> None:
        name = type(self).__name__
        self._parameters = parameters = Parameters(params, name)
        if not parameters.moving:
            raise StructureError(
                f"{name}: params holds no floating-point array to train. Pass a tree of arrays, "
                "such as the result of gv.variables, or a module."
            )
        engine = parameters.engine
        self._kernels = kernels = functional_named(engine.name)
        self._rule = rule
        self._lazy = bool(lazy)
        self._rate = Rate(engine, name, lr)
        self._count = engine.cell(kernels.xp.asarray(0, dtype=kernels.index_dtype()))
        self._cells = {
            position: [engine.cell(self._zeros(position)) for _ in rule.slots]
            for position in parameters.moving
        }

    def __repr__(self) -> str:
        settings = {"lr": self.lr, **vars(self._rule), "lazy": self._lazy}
        listed = ", ".join(f"{name}={value!r}" for name, value in settings.items())
        return f"{type(self).__name__}({listed})"

    @property
    def lr(self) -> LearningRate:
        """The learning rate as it was given: a number, or a function of the step count."""
        return self._rate.source

    @lr.setter
    def lr(self, source: LearningRate) -> None:
        self._require_uncompiled("lr", "Assign it between calls, or make it a schedule.")
        if self._rate.assign(source):
            self._parameters.engine.forget_compiled()

    @property
    def params(self) -> Tree:
        """The parameters as of the last step.

        Assign plain arrays, such as those of `gv.load`, and the leaves that are trained take their
        values, in place if they can. Assign trainable leaves, and those are trained from then on.
        """
        return self._parameters.tree

    @params.setter
    def params(self, tree: Tree) -> None:
        caller = f"{type(self).__name__}.params"
        self._require_uncompiled("params", "Assign them between calls.")
        old, engine = self._parameters, self._parameters.engine
        given = flatten_like(old.structure, tree, caller)
        values = {
            position: self._adopted(old, position, given[position], "value", caller)
            for position in old.moving
        }
        if any(engine.is_parameter(given[position]) for position in old.moving):
            self._rebind(Parameters(tree, caller), caller)
            return
        changes = {
            position: Change(None, self._kernels.cast(value, old.value(position).dtype), [])
            for position, value in values.items()
        }
        still = {
            position: self._adopted(old, position, leaf, "value", caller)
            if engine.is_array(old.leaves[position])
            else leaf
            for position, (owner, leaf) in enumerate(zip(old.owners, given, strict=True))
            if owner is None and leaf is not None and leaf is not old.leaves[position]
        }
        self._store_values(changes)
        old.replace_still(still)

    @property
    def state(self) -> dict[str, Tree]:
        """A copy of the step count and of the moments, each a tree shaped like the gradient."""
        copy = self._parameters.engine.copy
        slots = {
            position: [copy(cell.read()) for cell in cells]
            for position, cells in self._cells.items()
        }
        return self._packed(self._parameters, copy(self._count.read()), slots)

    @state.setter
    def state(self, state: Mapping[str, Tree]) -> None:
        engine = self._parameters.engine
        caller = f"{type(self).__name__}.state"
        step, slots = self._unpacked(self._parameters, state, caller)
        if engine.compilation() is not None and self._parameters.plain:
            self._require_uncompiled("state", "Return it from the compiled function.")
        writes: list[tuple[Cell, Array]] = [(self._count, step)]
        for position, cells in self._cells.items():
            writes += zip(cells, map(self._kernels.detached, slots[position]), strict=True)
        writes = [(cell, self._kernels.cast(value, cell.read().dtype)) for cell, value in writes]
        for cell, value in writes:
            cell.write(engine.copy(value))

    def step(self, grads: Tree) -> Tree:
        """Move the parameters against `grads`, and return them.

        Trainable leaves change in place; plain arrays are replaced, in a new tree, and the next
        step sees what is assigned to that tree. A leaf whose gradient is `None` stays as it is,
        and so do its moments.

        >>> import numpy as np, gradvalve as gv
        >>> weights = gv.Variable(np.array([1.0, 2.0]))
        >>> gv.optim.SGD(weights, lr=0.5).step(np.array([1.0, 1.0])).numpy()
        array([0.5, 1.5])
        """
        caller = f"{type(self).__name__}.step"
        parameters, engine = self._parameters, self._parameters.engine
        if parameters.plain and engine.compilation() is not None:
            raise TraceError(
                f"{caller}: a traced function cannot replace the plain array at "
                f"{parameters.structure.locate(parameters.plain[0])}. Use the pure form, "
                "params, state = optimizer.update(grads, state, params), or on NumPy and PyTorch "
                "make the parameters with gv.variables."
            )
        if parameters.plain and parameters.is_edited():
            self.params = parameters.tree
            parameters = self._parameters
        gradients = parameters.gradients(grads, caller)
        self._require_undifferentiated(gradients, caller)
        count = self._count.read()
        descent = self._descent(count, None, detach=True)
        changes = {
            position: descent.change(
                parameters.value(position),
                gradient,
                [cell.read() for cell in self._cells[position]],
            )
            for position, gradient in gradients.items()
        }
        self._store_values(changes)
        for position, change in changes.items():
            for cell, slot in zip(self._cells[position], change.slots, strict=True):
                if change.indices is None:
                    cell.write(slot)
                else:
                    cell.write_rows(change.indices, slot)
        self._count.write(count + 1)
        return self._parameters.tree

    def update(
        self, grads: Tree, state: Mapping[str, Tree], params: Tree, *, lr: LearningRate = None
    ) -> tuple[Tree, dict[str, Tree]]:
        """Return the parameters and state after one step, and change nothing.

        This is the form for `jax.jit`, and it is differentiable. `lr`, which may be traced,
        stands in for the optimizer's own.

        >>> import numpy as np, gradvalve as gv
        >>> params = {"w": np.array([1.0, 2.0])}
        >>> optimizer = gv.optim.SGD(params, lr=0.5)
        >>> params, state = optimizer.update({"w": np.ones(2)}, optimizer.state, params)
        >>> params["w"], int(state["step"])
        (array([0.5, 1.5]), 1)
        """
        caller = f"{type(self).__name__}.update"
        parameters = Parameters(params, caller)
        engine = self._parameters.engine
        if parameters.engine is not engine:
            raise EngineError(
                f"{caller}: the optimizer was made for {engine.name} arrays, but params holds "
                f"{parameters.engine.name} arrays. Make an optimizer for these."
            )
        gradients = parameters.gradients(grads, caller)
        step, slots = self._unpacked(parameters, state, caller)
        descent = self._descent(step, lr, detach=False)
        values = {position: parameters.value(position) for position in parameters.moving}
        for position, gradient in gradients.items():
            change = descent.change(values[position], gradient, slots[position])
            fresh = [change.value, *change.slots]
            if change.indices is not None:
                pairs = zip([values[position], *slots[position]], fresh, strict=True)
                fresh = [
                    self._kernels.set_rows(whole, change.indices, rows) for whole, rows in pairs
                ]
            values[position], *slots[position] = fresh
        return parameters.replace(values), self._packed(parameters, step + 1, slots)

    def _zeros(self, position: int) -> Array:
        engine = self._parameters.engine
        value = self._parameters.value(position)
        like = (
            value if value.dtype.itemsize >= 4 else self._kernels.widened(engine.zeros((), value))
        )
        return engine.zeros(tuple(value.shape), like)

    def _descent(self, count: Array, lr: LearningRate, *, detach: bool) -> Descent:
        engine, step = self._parameters.engine, count
        if engine.is_concrete(count):
            # A schedule that gets a Python int can use `math` and `if`.
            step = int(count)
        elif (count * 1.0).dtype != engine.widest_float(count):
            # Where integers promote to float32, the schedule would lose digits once compiled.
            step = self._kernels.cast(count, engine.widest_float(count))
        rate = self._rate.at(step, lr)
        return Descent(self._kernels, self._rule, rate, step, lazy=self._lazy, detach=detach)

    def _store_values(self, changes: dict[int, Change]) -> None:
        parameters, engine = self._parameters, self._parameters.engine
        replacements = {}
        for position in parameters.plain:
            if position in changes:
                indices, value, _ = changes[position]
                if indices is not None:
                    value = self._kernels.set_rows(parameters.value(position), indices, value)
                replacements[position] = value
        for position, (indices, value, _) in changes.items():
            if position in replacements:
                continue
            if indices is None:
                engine.assign(parameters.leaves[position], value)
            else:
                engine.assign_rows(parameters.leaves[position], indices, value)
        if replacements:
            parameters.replace(replacements)

    def _rebind(self, parameters: Parameters, caller: str) -> None:
        old = self._parameters
        dtypes = [
            [each.value(position).dtype for position in each.moving] for each in (old, parameters)
        ]
        if (parameters.engine, parameters.owners, dtypes[1]) != (old.engine, old.owners, dtypes[0]):
            raise StructureError(
                f"{caller}: the new parameters differ from the old in their engine, dtypes, ties "
                "or frozen leaves, so the state does not fit them. Make a new optimizer."
            )
        self._parameters = parameters
        old.engine.forget_compiled()

    def _packed(
        self, parameters: Parameters, step: Array, slots: dict[int, Arrays]
    ) -> dict[str, Tree]:
        state = {"step": step}
        for index, name in enumerate(self._rule.slots):
            column = {position: arrays[index] for position, arrays in slots.items()}
            state[name] = parameters.structure.mirror().unflatten(parameters.spread(column))
        return state

    def _unpacked(
        self, parameters: Parameters, state: Mapping[str, Tree], caller: str
    ) -> tuple[Array, dict[int, Arrays]]:
        names = ["step", *self._rule.slots]
        if not isinstance(state, Mapping) or set(state) != set(names):
            found = list(state) if isinstance(state, Mapping) else f"a {type(state).__name__}"
            raise StructureError(
                f"{caller}: expected a state with the keys {names}, found {found}. Take it from "
                "an optimizer of the same kind and settings."
            )
        slots: dict[int, Arrays] = {position: [] for position in parameters.moving}
        for name in self._rule.slots:
            leaves = flatten_like(parameters.structure, state[name], f"{caller}, in {name}")
            for position, arrays in slots.items():
                arrays.append(self._adopted(parameters, position, leaves[position], name, caller))
        return self._step_count(state["step"], caller), slots

    def _step_count(self, step: Any, caller: str) -> Array:
        engine, xp = self._parameters.engine, self._parameters.engine.namespace
        if engine_of_leaf(step) not in (engine, None):
            step = step.tolist()
        if type(step) is int:
            step = xp.asarray(step, dtype=self._kernels.index_dtype())
        is_count = engine.is_array(step) and not step.shape and not engine.is_floating(step)
        if not is_count or (engine.is_concrete(step) and int(step) < 0):
            raise StructureError(f"{caller}: step must be one integer, at least 0, not {step!r}")
        return step

    def _adopted(
        self, parameters: Parameters, position: int, leaf: Any, role: str, caller: str
    ) -> Array:
        """Return `leaf` checked against a parameter, and moved to its engine if on another."""
        source = engine_of_leaf(leaf)
        if source is not None and source is not parameters.engine:
            leaf = parameters.engine.from_numpy(source.to_numpy(leaf), parameters.value(position))
        return parameters.partner(position, leaf, role, caller)

    def _require_undifferentiated(self, gradients: dict[int, Array], caller: str) -> None:
        """New plain arrays look like a function of the old, but no derivative would reach those."""
        parameters = self._parameters
        if not parameters.plain:
            return
        inputs = [self.lr, *(parameters.leaves[position] for position in parameters.plain)]
        inputs += [gradients.get(position) for position in parameters.plain]
        if any(map(parameters.engine.is_differentiated, inputs)):
            raise TraceError(
                f"{caller}: the step is being differentiated, and would drop the derivative. Use "
                "params, state = optimizer.update(grads, state, params), which keeps it, or pass "
                "the parameters and gradients through gv.stop_gradient."
            )

    def _require_uncompiled(self, attribute: str, advice: str) -> None:
        if self._parameters.engine.compilation() is not None:
            raise TraceError(
                f"{type(self).__name__}.{attribute}: assigned inside a traced function, it would "
                f"change on the first call alone. {advice}"
            )
