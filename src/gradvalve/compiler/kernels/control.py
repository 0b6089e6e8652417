"""The steps that can stop a program: checks, and ops that run through NumPy."""

import dataclasses
from collections.abc import Callable
from typing import Any

from gradvalve.compiler.kernels.kernel import Frame, Routine


@dataclasses.dataclass(frozen=True)
class Check(Routine):
    """Stops the program unless its last view, a boolean, is true. The others are for `error`.

    A speculative check only tells that the fast program cannot be trusted, so the careful one
    passes it always.
    """

    error: Callable[..., Exception] | None = dataclasses.field(compare=False)
    speculative: bool = False

    def emit(self, frame: Frame) -> None:
        if not (self.speculative and frame.careful):
            frame.builder.return_if(~frame.operands[-1].at().load(), 1)

    def is_speculative(self) -> bool:
        return self.speculative


@dataclasses.dataclass(frozen=True, eq=False)
class Host(Routine):
    """Has no code: Python calls `evaluate` on its views, and stores the result in the last."""

    name: str
    evaluate: Callable[..., Any]

    def label(self) -> str:
        return f"NumPy {self.name}"
