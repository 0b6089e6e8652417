"""The processors that code is generated for.

A kernel reads the vector width and the number of registers from its target, so one generator
serves every instruction set. `GRADVALVE_TARGET` picks a narrower set than the host's best.
"""

import dataclasses
import functools
import os

import llvmlite.binding as llvm

from gradvalve.errors import EngineError


@dataclasses.dataclass(frozen=True)
class Target:
    """An instruction set, with what kernels need to know of it."""

    name: str
    architecture: str
    vector_bytes: int
    registers: int
    has_fused_multiply_add: bool = True
    has_masked_loads: bool = False
    # AVX2 has masked stores too, but on AMD's processors they are slower than several plain ones.
    has_masked_stores: bool = False
    cpu: str = "generic"
    features: str = ""
    needs: tuple[str, ...] = ()

    def lanes(self, itemsize: int) -> int:
        """How many elements of this size fill a vector register."""
        return self.vector_bytes // itemsize

    @property
    def triple(self) -> str:
        """LLVM's name for the architecture and the operating system."""
        if self.architecture == _host_architecture():
            return str(llvm.get_process_triple())
        return f"{self.architecture}-unknown-linux-gnu"


TARGETS = {
    target.name: target
    for target in (
        Target(
            "avx512",
            "x86_64",
            vector_bytes=64,
            registers=32,
            has_masked_loads=True,
            has_masked_stores=True,
            cpu="x86-64-v4",
            needs=("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
        ),
        Target(
            "avx2",
            "x86_64",
            vector_bytes=32,
            registers=16,
            has_masked_loads=True,
            cpu="x86-64-v3",
            needs=("avx2", "fma", "bmi2"),
        ),
        Target(
            "sse2",
            "x86_64",
            vector_bytes=16,
            registers=16,
            has_fused_multiply_add=False,
            cpu="x86-64",
        ),
        Target("neon", "aarch64", vector_bytes=16, registers=32, features="+neon"),
    )
}


def _host_architecture() -> str:
    architecture = str(llvm.get_process_triple()).split("-")[0]
    return "aarch64" if architecture == "arm64" else architecture


@functools.cache
def runnable_targets() -> tuple[Target, ...]:
    """The targets that this processor can run, the fastest first."""
    llvm.initialize_native_target()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # Some systems do not tell; the baseline of the architecture is left.
        features = llvm.FeatureMap()
    architecture = _host_architecture()
    targets = [
        target
        for target in TARGETS.values()
        if target.architecture == architecture and all(map(features.get, target.needs))
    ] or [Target("generic", architecture, 16, 16, has_fused_multiply_add=False)]
    if features:
        host = {"cpu": llvm.get_host_cpu_name(), "features": features.flatten()}
        targets[0] = dataclasses.replace(targets[0], **host)
    return tuple(targets)


def chosen_target() -> Target:
    """The target that `GRADVALVE_TARGET` names, or else the fastest that runs here."""
    targets = runnable_targets()
    name = os.environ.get("GRADVALVE_TARGET", "").lower() or targets[0].name
    for target in targets:
        if target.name == name:
            return target
    names = ", ".join(target.name for target in targets)
    raise EngineError(
        f"jit: GRADVALVE_TARGET is {name!r}, which this processor cannot run. "
        f"Unset it, or choose one of: {names}."
    )
