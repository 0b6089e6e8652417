"""The few collective operations that data parallelism needs, over each kind of group.

A group of processes moves vectors of one engine, its *carrier*, and serves the arrays of any. A
mesh axis is different in kind: one traced program stands for all of its ranks.
"""

import sys
from abc import ABC, abstractmethod
from typing import Any

from gradvalve.engines import engine_named
from gradvalve.engines.protocol import Arrays, Engine
from gradvalve.errors import EngineError
from gradvalve.typing import Array


class Processes(ABC):
    """Ranks that each run their own Python. All must make the same calls in the same order."""

    carrier: Engine
    rank: int
    size: int

    def carried(self, engine: Engine, array: Array) -> Array:
        """Return a dense leaf as a plain array of the carrier, to be read and never written."""
        return self.carrier.from_numpy(engine.to_numpy(array))

    def delivered(self, engine: Engine, array: Array, like: Array) -> Array:
        """Return an array of the carrier as one of `engine`, on the device of `like`."""
        return engine.from_numpy(self.carrier.to_numpy(array), like)

    def joined(self, arrays: Arrays) -> Array:
        """Return a new vector of the elements of carried arrays, which have one dtype."""
        xp = self.carrier.namespace
        return xp.concat([xp.reshape(array, (-1,)) for array in arrays])

    @abstractmethod
    def exchange(self, text: str) -> list[str]:
        """Return the text of every rank, in order."""

    @abstractmethod
    def sum(self, vector: Array) -> None:
        """Overwrite a joined vector with its sum over the ranks."""

    @abstractmethod
    def broadcast(self, vector: Array, root: int) -> None:
        """Overwrite a joined vector with the bits of the root's."""


class MeshAxis(ABC):
    """Ranks that are the devices, or the examples, along a named axis of a traced program."""

    engine: Engine
    size: int

    @abstractmethod
    def is_shared(self, array: Array) -> bool:
        """Whether the tracer knows that `array` is one value for all the ranks."""

    @abstractmethod
    def sum(self, arrays: Arrays) -> Arrays:
        """Return the sum of each array over the ranks."""

    @abstractmethod
    def concatenate(self, array: Array) -> Array:
        """Return the arrays of all the ranks, joined along their first axis."""

    @abstractmethod
    def broadcast(self, arrays: Arrays, root: int) -> Arrays:
        """Return the root's arrays."""


class _Communicator(Processes):
    """An MPI communicator, which moves NumPy's arrays."""

    def __init__(self, communicator: Any) -> None:
        self._communicator = communicator
        self._mpi = sys.modules["mpi4py.MPI"]
        self.carrier = engine_named("numpy")
        self.rank, self.size = communicator.Get_rank(), communicator.Get_size()

    def carried(self, engine: Engine, array: Array) -> Array:
        return engine.to_numpy(array)

    def delivered(self, engine: Engine, array: Array, like: Array) -> Array:
        return array if engine is self.carrier else engine.from_numpy(array, like)

    def exchange(self, text: str) -> list[str]:
        return list(self._communicator.allgather(text))

    def sum(self, vector: Array) -> None:
        self._communicator.Allreduce(self._mpi.IN_PLACE, vector, self._mpi.SUM)

    def broadcast(self, vector: Array, root: int) -> None:
        self._communicator.Bcast(vector.view("uint8"), root)


def group_of(group: Any, caller: str) -> Processes | MeshAxis:
    """Return the operations of what a user passed as a group."""
    # A library that is not imported can have made no group, so none is imported to ask.
    mpi, torch = sys.modules.get("mpi4py.MPI"), sys.modules.get("torch.distributed")
    if mpi is not None and isinstance(group, mpi.Intracomm) and group != mpi.COMM_NULL:
        return _Communicator(group)
    if torch is not None and torch.is_available() and isinstance(group, torch.ProcessGroup):
        from gradvalve.engines.torch.collectives import ProcessGroup

        return ProcessGroup(group)
    names = group if isinstance(group, tuple) else (group,)
    if sys.modules.get("jax") and names and all(isinstance(name, str) for name in names):
        from gradvalve.engines.jax.collectives import NamedAxis

        return NamedAxis(names, caller)
    raise EngineError(
        f"{caller}: {group!r} is not a group that this process belongs to. Pass an mpi4py "
        "communicator such as MPI.COMM_WORLD, a torch.distributed group such as group.WORLD after "
        "init_process_group, or, inside jax.shard_map, the name of a mesh axis."
    )
